// A PrivateUse1 device on host memory. Its tensors are plain ones with storages of their own, as a
// GPU's are, and the CPU's kernels do its arithmetic. It has no streams, and nothing runs ahead.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::Stream;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool has_float64 = true;
at::Generator* generator = nullptr;  // never freed, since Python may be gone by then

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    if (size) std::memset(data, 0xff, size);  // NaN, so that nothing can lean on fresh memory
    return {data, data, c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device) const override { return getStream(kDevice); }
  Stream exchangeStream(Stream) const override { return getStream(kDevice); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

at::ScalarType checked(optional<at::ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  bool is_wide = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(has_float64 || !is_wide, "this device has no float64");
  return dtype;
}

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, checked(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, checked(dtype));
}

// The same bytes, as a tensor of the CPU's.
Tensor seen_from_cpu(const Tensor& x) {
  if (x.is_cpu()) return x;
  auto twin = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), at::dtype(x.scalar_type()));
  twin._set_conj(x.is_conj());
  twin._set_neg(x.is_neg());
  return twin;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (target.numel()) seen_from_cpu(target).copy_(seen_from_cpu(source));
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) target.resize_(source.sizes());
  return copy_from(source, target, false);
}

// The CPU's kernels for these touch only sizes and storages, whichever device those are on.
const std::set<std::string> kOnLayouts = {
    "aten::as_strided", "aten::view", "aten::_reshape_alias", "aten::unfold", "aten::view_as_real",
    "aten::view_as_complex", "aten::set_", "aten::resize_", "aten::is_set_to"};

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  if (kOnLayouts.count(schema.name())) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  auto given = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    auto& value = *given++;
    if (argument.name() == "generator" && value.isNone()) value = *generator;
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu()) {
      TORCH_CHECK(!value.toTensor().dim(), schema.name(), ": ", argument.name(), " is on the CPU");
    }
  }
  at::native::cpu_fallback(op, stack);
}

void start(at::Generator own, bool float64) {
  generator = new at::Generator(own);
  has_float64 = float64;
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

TORCH_LIBRARY(host_device, m) { m.def("start", start); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}
