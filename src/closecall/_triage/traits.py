"""The op and the dtype in a test's name."""

import re

from .._output.results.entry import DEVICES, TestId

_DTYPE = re.compile(
    r"(?<![a-z0-9])(b?float(?:16|32|64)|float8_e\dm\d[a-z]*|complex(?:32|64|128)"
    r"|u?int(?:8|16|32|64)|bool|bf16|fp?(?:16|32|64))(?![a-z0-9])"
)
_SHORT_NAMES = {"bf16": "bfloat16"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}
# PyTorch's tests that are run for every OpInfo, foreach op or module: test_<this>_<op>_<device>.
_TEMPLATES = """
    (inplace_|fn_)?(grad|gradgrad|fail_gradgrad|fwgrad_bwgrad) (inplace_)?forward_mode_AD
    quick(_core_backward)? comprehensive compare_cpu dtypes errors multiple_devices cow_input
    out(_warning|_requires_grad_error|_integral_dtype)? noncontiguous_samples numpy_ref(_mps)?
    variant_consistency_(eager|jit) python_ref(_meta|_errors|_executor|_torch_fallback)?
    (neg_)?conj_view neg_view complex_half_reference_testing non_standard_bool_values
    promotes_int_to_float output_(grad_)?match backward forward(_ad)? operator view_replay
    reference_numerics(_normal|_small|_large|_extremal|_hard)?(_values)? reference_masked
    (non_)?contig(_vs_every_other|_vs_transposed|_size1|_size1_large_dim|_expand|_index)?
    batch_vs_slicing type_promotion ref_(small_input|large_input_[12]D|scalar_input)
    ref_(extremal|duplicate)_values (vmap)?(vjp|jvp|jvpall){1,2}(vmap)?(_has_batch_rule)?
    vmap_(exhaustive|autograd_grad) op_has_batch_rule (dispatch_(symbolic_)?)?meta_(in|out)place
    fake(_autocast|_crossref_backward_(no_)?amp)? schema_correctness parity memory_format
    cpu_gpu_parity non_contiguous_tensors aot_autograd(_symbolic)?_exhaustive
    make_fx(_fake|_symbolic)?_exhaustive
"""
_TEMPLATE = re.compile(f"test_(?:{'|'.join(_TEMPLATES.split())})")
_ON_DEVICE = re.compile(rf"(.+)_(?:{DEVICES})(?:_(?:b?float|complex|u?int|bool|e\dm)\w*)?$")
_NAMESPACES = re.compile(
    r"^(_refs_)?(nn_functional|nn|linalg|fft|special|masked|signal_windows|sparse)_"
)
_MAX_NAME = 300  # characters; what follows in a longer name is its parameters
_NOT_IN_A_NAMESPACE = ("masked_fill", "masked_scatter", "masked_select")


def dtype_of(test: TestId | None) -> str | None:
    """None if the name has several, since it does not say which is the result's."""
    names = _DTYPE.findall(test.name.lower()) if test else []
    dtypes = {_SHORT_NAMES.get(name, name) for name in names}
    return dtypes.pop() if len(dtypes) == 1 else None


def op_of(test: TestId | None) -> str | None:
    """As OpInfo names it, such as nn.functional.silu; a variant stays attached."""
    found = _ON_DEVICE.match(test.name) if test else None
    if not found:
        return None
    stem = found[1][:_MAX_NAME]
    cuts = (end for end in reversed(range(len(stem))) if stem[end] == "_")
    op = next((stem[end + 1 :] for end in cuts if _TEMPLATE.fullmatch(stem, 0, end)), "")
    if op.startswith(_NOT_IN_A_NAMESPACE):
        return op
    dotted = _NAMESPACES.sub(lambda m: f"{m[1] or ''}{m[2].replace('_', '.')}.", op)
    return dotted.replace("_refs_", "_refs.", 1) or None
