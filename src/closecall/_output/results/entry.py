"""One test's verdict, and the test's name in the forms that runners give it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..._verdict import Verdict, plain

FIGURES = ("mismatched", "total", "max_abs", "max_rel", "atol", "rtol")
DEVICES = (
    "cpu|cuda|xpu|mps|hpu|npu|mlu|musa|xla|mtia|tpu|gpu|rocm|hip|meta|lazy|vulkan|metal|openreg"
    "|privateuse1"
)
# At the end of a name, before its dtypes, or as a parameter; not as in test_compare_cpu_add.
_DEVICE_IN_NAME = re.compile(
    rf"(?<=[_\[-])({DEVICES})(?::?\d+)?(?=$|[\[\]-]|_(?:b?float|complex|u?int|tf|bf|fp)\d|_bool)"
)
_DEVICE_IN_CLASS = re.compile(rf"({DEVICES.upper()})$")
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


@dataclass(frozen=True)
class Entry:
    test: str
    verdict: Verdict
    dtype: str | None = None
    op: str | None = None
    device: str | None = None
    # Any of FIGURES as the test printed them. Its atol and rtol are those that it used; the
    # derived ones are the verdict's.
    figures: dict[str, float] | None = None
    group: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # further JSON fields
    failed: bool = False  # the test itself failed, so this is a failure even if it is rounding

    @property
    def is_failure(self) -> bool:
        return self.failed or not self.verdict

    def to_dict(self) -> dict[str, Any]:
        verdict = self.verdict.to_dict()
        figures = verdict["evidence"] if self.figures is None else plain(self.figures)
        return {
            "test": self.test,
            **verdict,
            "group": self.group,
            "op": self.op or (verdict["where"] or {}).get("op"),
            "dtype": self.dtype,
            "device": self.device,
            **{name: figures.get(name) for name in FIGURES},
            **plain(self.extras),
        }


@dataclass(frozen=True)
class TestId:
    name: str  # with its parameters
    classes: tuple[str, ...] = ()
    file: str | None = None
    is_node: bool = False  # pytest printed it so, whereas a module's name only suggests a file

    @classmethod
    def parse(cls, text: str) -> "TestId":
        """From `file.py::Class::name[parameters]` or `package.module.Class.name[parameters]`."""
        head, bracket, parameters = text.partition("[")
        if "::" in head:
            *scope, name = (part for part in head.split("::") if part != "()")
            has_file = bool(scope) and ("." in scope[0] or not scope[0])
            file = scope.pop(0).replace("\\", "/") if has_file else None
            return cls(name + bracket + parameters, tuple(scope), file or None, bool(file))
        if head.endswith(".py") or "/" in head or " " in head:
            return cls(text)
        # A generated name may hold dots too, as in test_add_torch.float16.
        start = head.rfind(".test") + 1 or (0 if head.startswith("test") else head.rfind(".") + 1)
        return cls.within(head[:start], head[start:] + bracket + parameters)

    @classmethod
    def within(cls, dotted: str, name: str) -> "TestId":
        """From a dotted module and class. Only classes start with a capital."""
        parts = [part for part in dotted.split(".") if part and part != "__main__"]
        first = len(parts)
        while first and parts[first - 1][0].isupper():
            first -= 1
        if not name.lower().startswith("test") and len(parts) == 1:  # a googletest suite
            first = 0
        return cls(name, tuple(parts[first:]), "/".join(parts[:first]) + ".py" if first else None)

    def __str__(self) -> str:
        return "::".join(filter(None, (self.file, *self.classes, self.name)))

    @cached_property
    def scope(self) -> tuple[str, ...]:
        folders = (self.file or "").removesuffix(".py").split("/")
        return (*(part for part in folders if part.strip(".")), *self.classes)

    def matches(self, other: "TestId") -> bool:
        """Whether both can be one test. Each runner prints its own share of the path."""
        shared = min(len(self.scope), len(other.scope))
        tails = (each.scope[len(each.scope) - shared :] for each in (self, other))
        return self.name == other.name and next(tails) == next(tails)

    def fuller(self, other: "TestId") -> "TestId":
        return max(self, other, key=lambda each: (each.is_node, len(each.scope)))

    @property
    def device(self) -> str | None:
        in_name = _DEVICE_IN_NAME.findall(self.name)
        in_class = _DEVICE_IN_CLASS.search(self.classes[-1]) if self.classes else None
        return in_class[1].lower() if in_class else in_name[-1] if in_name else None

    @property
    def on_any_device(self) -> tuple[str, ...]:
        """What this test's name shares with that of its twin on another device."""
        classes = (_DEVICE_IN_CLASS.sub("", each) for each in self.classes)
        return (*classes, _DEVICE_IN_NAME.sub("*", self.name))


class FailuresByTest:
    """Finds a test's failures, under whichever of its names they were reported."""

    def __init__(self, entries: list[Entry]) -> None:
        self._by_name: defaultdict[str, list[tuple[TestId, Entry]]] = defaultdict(list)
        for entry in entries:
            if entry.is_failure:
                test_id = TestId.parse(entry.test)
                self._by_name[test_id.name].append((test_id, entry))

    def __iter__(self) -> Iterator[Entry]:
        return (entry for namesakes in self._by_name.values() for _, entry in namesakes)

    def of(self, test: str) -> list[Entry]:
        test_id = TestId.parse(test)
        namesakes = self._by_name.get(test_id.name, ())
        return [entry for other, entry in namesakes if other.matches(test_id)]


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
