"""Contracts: what a correct kernel is allowed to do to its numbers."""

from dataclasses import dataclass, fields, replace
from itertools import combinations
from typing import Any

from ._core.errors import InputError

_OPERANDS = (None, "float32", "bfloat16x3", "tf32", "float16", "bfloat16")
_NARROWER = ("float32", "float16", "bfloat16")

# The values of each field, from the tightest to the loosest.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "matmul_operands": _OPERANDS,
    "conv_operands": _OPERANDS,
    "accumulator": (None, *_NARROWER),
    "accumulator_rounding": ("nearest", "toward-zero"),
    "narrow_partial_sums": (False, True),
    "intermediates": ("wide", "narrow", *_NARROWER),
    "flush_to_zero": (False, True),
    "math_library": ("standard", "fast"),
}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """A contract. `Precision()` is the one named "default".

    Attributes:
        matmul_operands: A format to which matmul operands may be cut: "float32",
            "bfloat16x3", "tf32", "float16" or "bfloat16". "tf32" and "bfloat16x3" are ways
            to multiply float32, and leave float64 alone.
        conv_operands: The same for convolutions.
        accumulator: A format in which sums may be kept. None means float32, or float64 for
            float64 data.
        accumulator_rounding: "nearest", or "toward-zero" for products on a matrix unit.
        narrow_partial_sums: Whether a 16-bit product may store split-K sums in 16 bits.
        intermediates: "wide" if 16-bit programs must compute in float32 and round once,
            "narrow" if they may store each step in 16 bits, or a format in which any
            intermediate may be stored.
        flush_to_zero: Whether subnormal numbers may be taken as zero.
        math_library: "standard" for elementary functions good to a few ulp, or "fast".
    """

    matmul_operands: str | None = None
    conv_operands: str | None = None
    accumulator: str | None = None
    accumulator_rounding: str = "nearest"
    narrow_partial_sums: bool = False
    intermediates: str = "narrow"
    flush_to_zero: bool = False
    math_library: str = "standard"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = ", ".join(map(repr, choices))
                raise InputError(
                    f"Precision.{name} cannot be {getattr(self, name)!r}; use one of {allowed}"
                )

    def __str__(self) -> str:
        """The shortest name of this contract, or else the fields that differ from default."""
        for count in range(1, len(_NAMED) + 1):
            for names in combinations(_NAMED, count):
                if _combine(names) == self:
                    return "+".join(names)
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Precision({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


_NAMED = {
    "default": Precision(),
    "strict": Precision(intermediates="wide"),
    "cuda": Precision(
        conv_operands="tf32", accumulator_rounding="toward-zero", narrow_partial_sums=True
    ),
    "tf32": Precision(matmul_operands="tf32", conv_operands="tf32"),
    "tpu": Precision(matmul_operands="bfloat16", conv_operands="bfloat16", flush_to_zero=True),
}
NAMES = (*_NAMED, "auto")


def loosest(*contracts: Precision) -> Precision:
    """The contract that allows whatever any of these allows."""
    return Precision(
        **{
            name: max((getattr(each, name) for each in contracts), key=choices.index)
            for name, choices in _CHOICES.items()
        }
    )


def _combine(names: tuple[str, ...]) -> Precision:
    combined = loosest(*(_NAMED[name] for name in names))
    return replace(combined, intermediates="wide") if "strict" in names else combined


@dataclass(frozen=True)
class PrecisionSpec:
    """What the caller asked for. "auto" can only be settled once the ops have run."""

    declared: Precision
    auto: bool = False

    def settle(self, observed: Precision) -> Precision:
        if not self.auto:
            return self.declared
        combined = loosest(self.declared, observed)
        return replace(combined, intermediates=self.declared.intermediates)


def parse_precision(precision: Precision | str | None) -> PrecisionSpec:
    if precision is None or isinstance(precision, Precision):
        return PrecisionSpec(precision or Precision())
    if not isinstance(precision, str):
        raise InputError(f"precision must be a name or a Precision, not {type(precision).__name__}")
    names = [name.strip().lower() for name in precision.split("+")]
    for name in names:
        if name not in NAMES:
            raise InputError(
                f"unknown precision {name!r}; the names are {', '.join(_NAMED)} and auto,"
                " and they combine as in 'cuda+tf32'"
            )
    named = tuple(name for name in names if name != "auto")
    return PrecisionSpec(_combine(named or ("default",)), auto="auto" in names)
