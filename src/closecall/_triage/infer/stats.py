"""The error statistics of a message about two results: printed, or worked out from that."""

import cmath
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, format_of
from ..message import Message, PrintedArray

# Calibrated: a number printed short matches some count of ulp by chance, about 2 * count * its
# relative uncertainty. These keep that chance near 1%, or else the count is unknown.
_MAX_RELATIVE_UNCERTAINTY, _CHANCE = 5e-4, 0.01
FEW_ULPS = 4  # Calibrated: results this near are neighbours on their grid
FEW_FAIL = 0.05  # Calibrated: this share of the elements is the tail of a distribution
MANY_ELEMENTS = 16  # Calibrated: enough for a share of them to mean something
# Calibrated: the largest of a few dozen Gaussian values is under four times their median size.
_LARGEST_PER_MEDIAN = 4


class UlpCount(NamedTuple):
    """The difference of two near floats is a whole number of their ulps.

    So 2.3365e-5 = 49 x 2^-21 is 49 ulp of float32 numbers near 4, or a few times that of smaller
    ones, by a chance that halves with each factor of 2.
    """

    amount: int  # odd
    size: float  # a power of two


def ulps_in(value: float | None) -> UlpCount | None:
    """As an odd number times a power of two; None if printing has hidden that."""
    if not value or not math.isfinite(value):
        return None
    exact = _exact_ulps(abs(value))
    uncertainty = min(getattr(value, "uncertainty", 0.0) / abs(value), _MAX_RELATIVE_UNCERTAINTY)
    # Printed to float64's last digits, or short enough for float32: then nothing was cut off.
    if uncertainty < 2.0**-50 or exact.amount < 2**24:
        return exact
    fraction, exponent = math.frexp(abs(value))
    for bits in range(1, int(math.log2(_CHANCE / uncertainty))):
        amount = round(fraction * 2**bits)
        if abs(amount - fraction * 2**bits) <= uncertainty * amount:
            return _exact_ulps(math.ldexp(amount, min(exponent, 1023) - bits))
    return None


def _exact_ulps(value: float) -> UlpCount:
    numerator, _ = value.as_integer_ratio()
    amount = numerator // (numerator & -numerator) if numerator else 1
    return UlpCount(amount, value / amount)


def significant_bits(value: complex) -> int:
    parts = (part for part in (value.real, value.imag) if part and math.isfinite(part))
    return max((_exact_ulps(abs(part)).amount.bit_length() for part in parts), default=0)


def fits(value: complex, format: Format) -> bool:
    return significant_bits(value) <= format.fraction_bits + 1


class ElementPair(NamedTuple):
    actual: complex
    expected: complex
    uncertainty: float = 0.0  # of their difference, from printing

    @property
    def error(self) -> float:
        return magnitude(self.actual - self.expected)

    @property
    def is_finite(self) -> bool:
        return cmath.isfinite(self.actual) and cmath.isfinite(self.expected)


def magnitude(value: complex) -> float:
    """As abs, which raises where a complex number's would overflow."""
    return math.hypot(value.real, value.imag)


def paired(actual: PrintedArray | None, expected: PrintedArray | None) -> list[ElementPair]:
    if actual is None or expected is None:
        return []
    if expected.is_whole and len(expected.elements) == 1:  # broadcast
        places: Iterator[tuple[int, int]] = ((i, 0) for i in range(len(actual.elements)))
    else:
        places = ((i, i) for i in range(_aligned(actual, expected)))
    return [
        ElementPair(
            actual.elements[i],
            expected.elements[j],
            actual.uncertainty[i] + expected.uncertainty[j],
        )
        for i, j in places
    ]


def _aligned(actual: PrintedArray, expected: PrintedArray) -> int:
    """How many elements correspond. Lines are cut by width, so the two sides stop apart."""
    if actual.is_whole and expected.is_whole and len(actual.elements) != len(expected.elements):
        return 0
    ends = ((*side.gaps, len(side.elements)) for side in (actual, expected))
    shared = 0
    for first, second in zip(*ends, strict=False):
        shared = min(first, second)
        if first != second:
            break
    return shared


def is_wide(format: Format | None) -> bool:
    return format in (FLOAT32, FLOAT64)


class MessageStats:
    def __init__(self, message: Message, dtype: str | None) -> None:
        self.message = message
        self.dtype = message.dtype or dtype
        self.atol, self.rtol = message.figures.get("atol"), message.figures.get("rtol")
        self.total = message.figures.get("total")
        self.shown = paired(message.actual, message.expected)
        self.is_whole = bool(self.shown) and all(
            side and side.is_whole for side in (message.actual, message.expected)
        )
        # Only failing elements are printed, and those near zero fail first.
        self.is_selected = message.detail.get("shown") in ("first", "list")
        # Those printed in full, whose last bits can be read.
        exact = [ElementPair(*each) for each in message.pairs] or [
            p for p in self.shown if not p.uncertainty
        ]
        self.exact = [each for each in exact if each.is_finite and each.error]
        self.finite = [each for each in self.shown if each.is_finite] or self.exact

    @cached_property
    def failing(self) -> list[ElementPair]:
        """The printed elements that differ by more than the test and the printing allow."""
        atol, rtol = self.atol or 0.0, self.rtol or 0.0
        wrong = [
            p for p in self.finite if p.error > p.uncertainty + atol + rtol * magnitude(p.expected)
        ]
        return wrong if len(wrong) > len(self.exact) else self.exact

    @cached_property
    def max_abs(self) -> float | None:
        """Over the failing elements only, as are all the printed maxima."""
        if "max_abs" in self.message.figures:
            return self.message.figures["max_abs"]
        if self.is_whole and self.finite:
            return max(each.error + each.uncertainty for each in self.failing or self.finite)
        return None

    @cached_property
    def max_rel(self) -> float | None:
        if self.message.figures.get("max_rel"):  # zero is a figure that was cut or too short
            return self.message.figures["max_rel"]
        # Printing may hide which elements fail; then any may.
        if self.is_whole and (suspects := self.failing or [p for p in self.finite if p.expected]):
            return max(_ratio(p.error + p.uncertainty, magnitude(p.expected)) for p in suspects)
        return None

    @cached_property
    def share(self) -> float | None:
        if self.message.share is not None:
            return self.message.share
        return len(self.failing) / len(self.shown) if self.is_whole else None

    @cached_property
    def ulps(self) -> UlpCount | None:
        """The largest error, in ulp of the grid that both sides lie on."""
        if "max_abs" not in self.message.figures and self.exact:
            return ulps_in(max(each.error for each in self.exact))
        return ulps_in(self.message.figures.get("max_abs"))

    @cached_property
    def scale(self) -> float | None:
        """The size of the larger results, with no heed to a mask's huge values."""
        sizes = sorted(magnitude(each.expected) for each in self.finite if each.expected)
        return min(sizes[-1], _LARGEST_PER_MEDIAN * sizes[(len(sizes) - 1) // 2]) if sizes else None

    @cached_property
    def typical_error(self) -> float | None:
        """Of the printed elements, as a share of their norm."""
        norm = math.hypot(*(magnitude(each.expected) for each in self.finite))
        error = math.hypot(*(each.error for each in self.finite if each.error > each.uncertainty))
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
        is_on_grid = self.ulps is not None and fits(self.ulps.amount, FLOAT32)
        if default == FLOAT64 and not self.message.from_torch:
            return FLOAT64
        if expects_float64 and named == FLOAT32 and not is_on_grid:
            return FLOAT64
        if named and named.is_float8:
            return None  # that of the inputs; the result is seldom as coarse
        if named and named.is_half and default == FLOAT32 and not self._is_few_ulps:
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
            and self._is_few_ulps
            and bits > BFLOAT16.fraction_bits
        ):
            return BFLOAT16 if bits == BFLOAT16.fraction_bits + 1 else FLOAT16
        return self.stored

    @property
    def _is_few_ulps(self) -> bool:
        return self.ulps is not None and self.ulps.amount <= FEW_ULPS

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
        is_bfloat16 = self.message.default_dtype == "bfloat16" or (bits > 4 and self._is_few_ulps)
        return BFLOAT16 if is_bfloat16 and relative >= BFLOAT16.unit else None


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else math.inf
