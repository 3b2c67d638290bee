"""The sizes in a message about two results: printed, or worked out from what is printed."""

import math
from functools import cached_property

from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, format_of
from ..message import Message
from .bits import Steps, fits, significant_bits, steps_of
from .pairs import Pair, paired, size

# Results within this many steps of each other are neighbours on their grid.
FEW_STEPS = 4
MANY_ELEMENTS = 16  # enough for a share of them to mean something
# The largest of a few dozen Gaussian values is under four times their median size.
_LARGEST_PER_MEDIAN = 4


def is_wide(format: Format | None) -> bool:
    return format in (FLOAT32, FLOAT64)


class Measures:
    def __init__(self, message: Message, dtype: str | None) -> None:
        self.message = message
        self.dtype = message.dtype or dtype
        self.atol, self.rtol = message.figures.get("atol"), message.figures.get("rtol")
        self.total = message.figures.get("total")
        self.shown = paired(message.actual, message.expected)
        self.is_whole = bool(self.shown) and all(
            side and side.is_whole for side in (message.actual, message.expected)
        )
        # Those printed in full, whose last bits can be read.
        exact = [Pair(*each) for each in message.pairs] or [p for p in self.shown if not p.slack]
        self.exact = [each for each in exact if each.is_finite and each.error]
        self.finite = [each for each in self.shown if each.is_finite] or self.exact

    @cached_property
    def failing(self) -> list[Pair]:
        """The printed elements that differ by more than the test and the printing allow."""
        atol, rtol = self.atol or 0.0, self.rtol or 0.0
        wrong = [p for p in self.finite if p.error > p.slack + atol + rtol * size(p.expected)]
        return wrong if len(wrong) > len(self.exact) else self.exact

    @cached_property
    def max_abs(self) -> float | None:
        """Over the failing elements only, as are all the printed maxima."""
        if "max_abs" in self.message.figures:
            return self.message.figures["max_abs"]
        if self.is_whole and self.finite:
            return max(each.error + each.slack for each in self.failing or self.finite)
        return None

    @cached_property
    def max_rel(self) -> float | None:
        if self.message.figures.get("max_rel"):  # zero is a figure that was cut or too short
            return self.message.figures["max_rel"]
        # Printing may hide which elements fail; then any may.
        if self.is_whole and (suspects := self.failing or [p for p in self.finite if p.expected]):
            return max(_ratio(p.error + p.slack, size(p.expected)) for p in suspects)
        return None

    @cached_property
    def share(self) -> float | None:
        if self.message.share is not None:
            return self.message.share
        return len(self.failing) / len(self.shown) if self.is_whole else None

    @cached_property
    def steps(self) -> Steps | None:
        """The largest error, in steps of the grid that both sides lie on."""
        if "max_abs" not in self.message.figures and self.exact:
            return steps_of(max(each.error for each in self.exact))
        return steps_of(self.message.figures.get("max_abs"))

    @cached_property
    def scale(self) -> float | None:
        """The size of the larger results, with no heed to a mask's huge values."""
        sizes = sorted(size(each.expected) for each in self.finite if each.expected)
        return min(sizes[-1], _LARGEST_PER_MEDIAN * sizes[(len(sizes) - 1) // 2]) if sizes else None

    @cached_property
    def typical_error(self) -> float | None:
        """Of the printed elements, as a share of their norm."""
        norm = math.hypot(*(size(each.expected) for each in self.finite))
        error = math.hypot(*(each.error for each in self.finite if each.error > each.slack))
        return error / norm if 0 < norm < math.inf else None

    @cached_property
    def is_integer(self) -> bool:
        names = (self.message.dtype or self.message.default_dtype, self.dtype)
        is_named = any(name and name.startswith(("int", "uint", "bool")) for name in names)
        largest = self.message.figures.get("max_abs", 1.0)
        is_whole_number = largest >= 1 and float(largest).is_integer()
        # An op on integers may give floats, as sin does; those have a tolerance of their own.
        gives_floats = format_of(self.message.default_dtype) is not None
        return is_named and is_whole_number and not gives_floats

    @cached_property
    def stored(self) -> Format | None:
        """The format that the compared arrays are said to have."""
        named, default = format_of(self.dtype), format_of(self.message.default_dtype)
        if self.message.dtype:
            return named
        # A name may tell of something else than the result, as test_sqrt_via_float32 does.
        expects_float64 = 0 < (self.rtol or 1) < FLOAT32.unit / 1000
        is_on_grid = self.steps is not None and fits(self.steps.amount, FLOAT32)
        if default == FLOAT64 and not self.message.from_torch:
            return FLOAT64
        if expects_float64 and named == FLOAT32 and not is_on_grid:
            return FLOAT64
        if named and named.is_float8:
            return None  # that of the inputs; the result is seldom as coarse
        if named and named.is_half and default == FLOAT32 and not self._is_few_steps:
            return FLOAT32  # 16-bit inputs, but assert_close saw a float32 result
        if named:
            return named
        # Tests choose tolerances equal to the other defaults too often to go by them.
        return FLOAT32 if default == FLOAT32 else self._format_by_maxima

    @cached_property
    def format(self) -> Format | None:
        """The format that both results were rounded to, which a cast before the test may hide."""
        values = [value for each in self.exact for value in (each.actual, each.expected)]
        bits = max(map(significant_bits, values), default=0)
        is_telling = any(not float(value.real).is_integer() for value in values)
        if bits > FLOAT16.fraction_bits + 1:
            if bits <= FLOAT32.fraction_bits + 1 and self.stored in (None, FLOAT64):
                return FLOAT32
        elif (
            is_telling
            and self.stored is None
            and self._is_few_steps
            and bits > BFLOAT16.fraction_bits
        ):
            return BFLOAT16 if bits == BFLOAT16.fraction_bits + 1 else FLOAT16
        return self.stored

    @property
    def _is_few_steps(self) -> bool:
        return self.steps is not None and self.steps.amount <= FEW_STEPS

    @property
    def _format_by_maxima(self) -> Format | None:
        """PyTorch divides in the tensors' dtype, so the quotient has as many bits as that."""
        relative, absolute = (self.message.figures.get(each) for each in ("max_rel", "max_abs"))
        if not (self.message.in_dtype and relative and absolute and math.isfinite(relative)):
            return None
        if not fits(absolute, FLOAT32):
            return FLOAT64
        bits = significant_bits(relative)
        if not fits(relative, FLOAT32):  # old releases divided in float64, whatever the dtype
            return FLOAT64 if relative < FLOAT32.unit / 2 else None
        if bits > FLOAT16.fraction_bits + 1:
            return FLOAT32
        if bits > BFLOAT16.fraction_bits + 1:
            return FLOAT16
        # One float16 quotient in eight is this short too; 1.0 or 0.25 is short in any format.
        is_bfloat16 = self.message.default_dtype == "bfloat16" or (bits > 4 and self._is_few_steps)
        return BFLOAT16 if is_bfloat16 and relative >= BFLOAT16.unit else None


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else math.inf
