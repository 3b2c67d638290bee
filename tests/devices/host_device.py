"""The device "host", of host_device.cpp. Importing this registers it.

A process can have only one such device, and keeps it, so what uses it runs in a process of its own.
HOST_DEVICE_LIBRARY names the built library. With HOST_DEVICE_FLOAT64=0 it has no float64, as MPS.
"""

import os
from contextlib import contextmanager

import stand_ins
import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
HAS_FLOAT64 = os.environ.get("HOST_DEVICE_FLOAT64") != "0"


class Module:
    """`torch.host`. Like `torch.mps`, it has a generator and no `is_initialized`."""

    generator = torch.Generator()
    is_capturing = False

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def is_current_stream_capturing(self):
        return self.is_capturing

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=0):
        return self.generator.get_state()

    def set_rng_state(self, state, device=0):
        self.generator.set_state(state)


torch.utils.rename_privateuse1_backend("host")
torch._register_device_module("host", Module())
torch.ops.load_library(os.environ["HOST_DEVICE_LIBRARY"])
torch.ops.host_device.start(Module.generator, HAS_FLOAT64)
DEVICE = torch.device("host", 0)


def through_cpu(function, factor=1):
    """A kernel that no dispatch mode sees into, as one in C++."""

    def kernel(*args, **kwargs):
        with torch.utils._python_dispatch._disable_current_modes():
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
            results = function(*args, **kwargs)
            if factor != 1:
                (results if isinstance(results, torch.Tensor) else results[0]).mul_(factor)
            return tree_map_only(torch.Tensor, lambda each: each.to(DEVICE), results)

    return kernel


def convolution_backward(grad, x, weight, *rest):
    return aten.convolution_backward(grad, x, weight, [grad.shape[1]], *rest)


# PyTorch's layers call these on a vendor's device.
KERNELS = {
    "convolution_overrideable": aten.convolution,
    "convolution_backward_overrideable": convolution_backward,
    **{name: each for name, each in stand_ins.KERNELS.items() if name.startswith("_thnn_fused")},
}
library = torch.library.Library("aten", "IMPL")
for name, function in KERNELS.items():
    library.impl(name, through_cpu(function), "PrivateUse1")


@contextmanager
def faulty(name, factor=1.01, function=None):
    """The device gets a kernel of its own for this op, whose first result is off by a factor."""
    op = torch._library.utils.lookup_op(name if "::" in name else f"aten::{name}")
    with torch.library._scoped_library(op.namespace, "IMPL") as scoped:
        scoped.impl(op, through_cpu(function or op, factor), "PrivateUse1")
        yield


@contextmanager
def capturing():
    """As CUDA does while it captures a graph, it refuses to be waited for. Ops do run here."""

    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    with torch.library._scoped_library("aten", "IMPL") as scoped:
        for name in ("equal", "_local_scalar_dense"):
            scoped.impl(name, refuse, "PrivateUse1")
        torch.host.is_capturing = True
        try:
            yield
        finally:
            torch.host.is_capturing = False
