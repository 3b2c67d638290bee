"""How far rounding may move an element when the program is unknown."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._arrays.convert import Array, ulp, widen
from .._formats import FLOAT32, FORMATS, TF32, Format, coarsest, finest, operand_cut
from .._precision import Precision
from .difference import Difference
from .measures import rms
from .scan import CLOSE_ULP

# A Gaussian error passes 6 sigma once in 500 million elements.
_SIGMAS = 6.0
# The RMS of a Gaussian error over its mean size is sqrt(pi / 2).
_SIGMA_PER_MEAN = 1.25
# A row or a column needs this many elements for its RMS to be good to a fifth.
_MIN_LINE = 16
# An element with an error above this share of itself has lost its leading digit.
_SWAMPED = 0.25
# Of Gaussian results, a share 0.8 * noise / _SWAMPED is swamped by cancellation; twice that is
# allowed, for a sharper peak at zero.
_SWAMPED_PER_NOISE = 2 * 0.8 / _SWAMPED
# A mean sign of one half is three errors one way for each one the other way.
_ONE_SIDED = 0.5


@dataclass(frozen=True)
class Limits:
    """Errors in ulp of `format`, the coarsest that the data or the contract brings in."""

    format: Format
    each: int  # rounding, for one element
    mean: float  # rounding, on average
    beyond: int  # more than rounding gives in any ordinary well-conditioned program


def limits_for(stored: Format, contract: Precision) -> Limits:
    # Convolution operands are left out: nothing here says that there was a convolution.
    operands = operand_cut(contract.matmul_operands, stored)
    named = (contract.accumulator, contract.intermediates)
    format = coarsest(stored, operands, *(FORMATS.get(name or "") for name in named))
    if format.fraction_bits >= FLOAT32.fraction_bits:
        # Sums are kept in the format itself. Two orders of n terms differ by about
        # 0.2 sqrt(n) ulp RMS: 32 is 6 sigma for 700 terms in a row, and 512 for 180,000.
        return Limits(format, 32, 8, 512)
    if format.is_float8 or (format == stored and contract.intermediates == "wide"):
        return Limits(format, CLOSE_ULP, 0.5, 4)  # one rounding on each side
    if format == TF32:
        # Truncation takes 0.35 eps off each operand on average. So a product comes out 0.7 eps
        # short, which is 1 ulp on average and 1.4 at most, with a store's noise on top.
        return Limits(format, 6, 1.4, 12)
    # Sums are kept wider, so only stores count. Two on each side give 2 * 0.29 = 0.58 ulp RMS:
    # 0.46 on average, and 3.5 at 6 sigma.
    return Limits(format, 4, 0.5, 8)


class Spread:
    """The errors of two floating-point arrays, beside the sizes that could have caused them.

    An element that is small through cancellation carries the error of a typical one. So it is
    allowed, on top of its own ulp, the absolute error that the typical elements really show.
    """

    def __init__(self, actual: Array, expected: Array, stored: Format, limits: Limits) -> None:
        actual, expected = widen(actual), widen(expected)
        dtype = np.result_type(actual, expected)
        self.actual, self.expected = np.asarray(actual, dtype), np.asarray(expected, dtype)
        self.stored, self.limits = stored, limits
        self.size = np.nan_to_num(np.abs(expected), nan=0, posinf=0)
        self.error = np.abs(self.difference_within(np.zeros(())).error)
        self.overall = rms(self.size[self.size > 0])

    def difference_within(self, allowed: Array) -> Difference:
        sigma = np.broadcast_to(allowed / _SIGMAS, self.actual.shape)
        return Difference(self.actual, self.expected, sigma, _SIGMAS, self.stored)

    @cached_property
    def typical(self) -> Array:
        """The size of the elements around each one: a row factor times a column factor."""
        typical = np.full((1,) * self.size.ndim, self.overall)
        if self.size.ndim < 2 or not self.overall:
            return np.broadcast_to(typical, self.size.shape)
        squares = np.square(self.size / self.overall)
        for axes in ((-1,), tuple(range(self.size.ndim - 1))):
            amount = np.count_nonzero(self.size, axis=axes, keepdims=True)
            factor = squares.sum(axes, keepdims=True) / np.maximum(amount, 1)
            factor = np.where((amount >= _MIN_LINE) & (factor > 0), factor, 1)
            squares /= factor
            typical = typical * np.sqrt(factor)
        return np.broadcast_to(typical, self.size.shape)

    @cached_property
    def _unit(self) -> Array:
        """The ulp of each element, or of a typical one if that is larger."""
        return np.asarray(ulp(np.maximum(self.size, self.typical), self.limits.format))

    @cached_property
    def in_ulp(self) -> Array:
        return np.asarray(self.error / self._unit)

    @cached_property
    def mean_ulp(self) -> float:
        """Over the elements too large to have cancelled much. One wild element counts little."""
        large = self.size >= self.typical / 4
        size, error = self.size[large], self.error[large]
        # In whole steps of the stored format: against a wider side, the last rounding is not noise.
        step = ulp(size, self.stored)
        errors = np.rint(error / step) * step / self._unit[large]
        return float(np.minimum(errors, self.limits.each).mean()) if errors.size else 0.0

    @cached_property
    def noise(self) -> float:
        """The mean error that cancellation could leave, as a share of the typical size."""
        parts = (self.expected.real, self.expected.imag)[: 1 + np.iscomplexobj(self.expected)]
        if all((part > 0).all() or (part < 0).all() for part in parts):
            return 0.0  # nothing reaches zero, so a small element may be exact in its own right
        # Errors below the last stored bit cannot be seen, but the arithmetic makes them.
        unseen = finest(self.stored, FLOAT32).eps
        return min(self.mean_ulp, self.limits.mean) * self.limits.format.eps + unseen

    @cached_property
    def difference(self) -> Difference:
        own = self.limits.each * ulp(self.size, self.limits.format)
        return self.difference_within(own + _SIGMAS * _SIGMA_PER_MEAN * self.noise * self.typical)

    @cached_property
    def background(self) -> Difference:
        """Against the median error, however large: shows a place that stands out from it."""
        sigma = _SIGMA_PER_MEAN * float(np.median(self.in_ulp))
        return self.difference_within(max(_SIGMAS * sigma, self.limits.each) * self._unit)

    def hides_small_elements(self) -> bool:
        """Whether more elements have lost their leading digit than cancellation accounts for."""
        resolved = CLOSE_ULP * ulp(self.size, self.stored)
        swamped = np.count_nonzero(self.error > np.maximum(_SWAMPED * self.size, resolved))
        return bool(swamped > 1 + _SWAMPED_PER_NOISE * self.noise * self.size.size)

    def is_one_sided(self) -> bool:
        """Whether the errors that only cancellation excuses share a sign, as noise does not."""
        excused = self.error > self.limits.each * ulp(self.size, self.limits.format)
        signs = np.sign(self.difference.error[excused].real)
        chance = _SIGMAS * math.sqrt(signs.size)
        # An offset gives them one sign, and a wrong factor or a clamp gives them the result's.
        sums = (signs.sum(), (signs * np.sign(self.expected[excused].real)).sum())
        return bool(max(map(abs, sums)) > max(chance, _ONE_SIDED * signs.size))

    def has_outlier(self) -> bool:
        """Whether an error within the limit is still no tail of the others.

        Only in narrow formats, where the limit is wide enough to hold a lost term of a sum.
        """
        if self.limits.format.fraction_bits >= FLOAT32.fraction_bits:
            return False
        return bool(self.in_ulp.max() > CLOSE_ULP + _SIGMAS * _SIGMA_PER_MEAN * self.mean_ulp)

    def is_beyond_rounding(self) -> bool:
        """Whether some error is too large for rounding even if its whole row has cancelled."""
        overall = self.limits.each * ulp(np.array(self.overall), self.limits.format)
        beyond = (self.in_ulp > self.limits.beyond) & (self.error > overall)
        return bool((beyond & self.difference.wrong).any())
