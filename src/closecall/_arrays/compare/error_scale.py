"""Each error of two arrays, beside the sizes that could have caused it.

An element that is small through cancellation carries the error of a typical one. So it is
allowed, on top of its own ulp, the absolute error that the typical elements really show.
"""

import copy
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..._core.formats import FLOAT32, Format, finest
from ..._precision import Precision
from ..convert import Array
from ..numerics import binade, sizes, ulp, widen, zero_where
from ..windows import WINDOW, Index, Sides, Window
from .difference import Difference
from .limits import limits_for
from .local_rms import Typical

# A Gaussian error passes 6 sigma once in 500 million elements.
SIGMAS = 6.0
# The RMS of a Gaussian error over its mean size is sqrt(pi / 2).
SIGMA_PER_MEAN = 1.25
# Arrays up to this size are searched whole: sampling them would take as long.
SMALL = WINDOW // 2
# The mean size of 4,096 errors is good to 2% even if half of them are zero.
_SAMPLE, _MIN_SAMPLE = 1 << 14, 1 << 12
# A typical size is at most sqrt(n) times the largest, so only this near the top can it overflow.
_HEADROOM = 2.0**24


class Errors:
    """Of some elements that may not differ at all, as integers may not."""

    def __init__(self, actual: Array, expected: Array) -> None:
        self.actual, self.expected = actual, expected
        self.is_finite = True

    @cached_property
    def size(self) -> Array:
        return np.abs(widen(self.expected))

    @cached_property
    def error(self) -> Array:
        gap = np.abs(widen(self.actual) - widen(self.expected))
        # float64 may round a gap away.
        return np.asarray(np.maximum(gap, self.actual != self.expected))

    @cached_property
    def ratio(self) -> Array:
        """Each error over the most that is allowed. Above 1, the element is wrong."""
        return np.where(self.actual != self.expected, np.inf, 0.0)

    def difference(self) -> Difference:
        return Difference(self.actual, self.expected, np.zeros(self.actual.shape), 0.0, None)


class Ruler:
    """Measures any window of two arrays, or any choice of their elements."""

    def __init__(self, sides: Sides) -> None:
        self.sides = sides

    def windows(self) -> Iterator[tuple[Window, Errors]]:
        return ((window, self.within(window)) for window in self.sides.windows())

    def within(self, window: Window) -> Errors:
        return Errors(*self.sides.read(window))

    def at(self, positions: Array) -> Errors:
        return Errors(*self.sides.gather(positions))

    @cached_property
    def sample(self) -> Array:
        """Positions drawn evenly from the whole array, the same ones in every run."""
        if self.sides.size <= SMALL:
            return np.arange(self.sides.size)
        return np.sort(np.random.default_rng(0).integers(self.sides.size, size=_SAMPLE))


class FloatErrors(Errors):
    """In the working dtype. Sizes are kept as powers of two, since an ulp may be subnormal."""

    def __init__(
        self, ruler: "FloatRuler", at: Window | Index, actual: Array, expected: Array
    ) -> None:
        if ruler.flushes:
            lost = (actual == 0) | (expected == 0)
            lost &= np.abs(actual - expected) < ruler.stored.tiny
            actual = np.where(lost, expected, actual) if lost.any() else actual
        super().__init__(actual, expected)
        self._ruler, self._at = ruler, at
        # Zero where both hold the same NaN or infinity, and infinite where only one does.
        self.error = np.abs(actual - expected)
        self.is_finite = bool(np.isfinite(self.error.max(initial=0)))
        if not self.is_finite:
            same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            self.error = zero_where(self.error, same)
            # As whole numbers, a positive NaN's bits are above those of infinity.
            bits = self.error.view(f"u{self.error.itemsize}")
            infinity = np.array(np.inf, self.error.dtype).view(bits.dtype)
            np.clip(bits, bits.dtype.type(0), infinity, out=bits)

    @cached_property
    def size(self) -> Array:
        return np.abs(self.expected) if self.is_finite else sizes(self.expected)

    @cached_property
    def typical(self) -> Array:
        typical = self._ruler.typical.at(self._at, self.size.dtype)
        return np.minimum(typical, np.finfo(typical.dtype).max) if self._is_near_top else typical

    @cached_property
    def own(self) -> Array:
        """The binade of each element."""
        return binade(self.size, self._ruler.limits.format)

    @cached_property
    def pooled(self) -> Array:
        """The binade of each element, or of a typical one if that is larger."""
        return np.maximum(self.own, binade(self.typical, self._ruler.limits.format))

    @cached_property
    def in_ulp(self) -> Array:
        in_ulp: Array = self.error / self.pooled
        in_ulp *= 1 / self._ruler.limits.format.eps
        return in_ulp

    @cached_property
    def _allowed(self) -> tuple[Array, float]:
        """The error that is allowed, as two factors."""
        ruler, eps = self._ruler, self._ruler.limits.format.eps
        if ruler.background_ulp is not None:
            return self.pooled, ruler.background_ulp * eps
        share = ruler.limits.each * eps
        floor = SIGMAS * SIGMA_PER_MEAN * ruler.noise / share
        if self._is_near_top:  # an allowance that overflowed would pass any error; floor is under 3
            return self.own / 4 + floor / 4 * self.typical, 4 * share
        return self.own + floor * self.typical, share

    @cached_property
    def ratio(self) -> Array:
        base, share = self._allowed
        ratio: Array = self.error / base
        ratio /= share
        return ratio

    def difference(self) -> Difference:
        base, share = self._allowed
        return self.difference_within(widen(base) * share)

    def difference_within(self, allowed: Array) -> Difference:
        actual, expected = widen(self.actual), widen(self.expected)
        return Difference(actual, expected, allowed / SIGMAS, SIGMAS, self._ruler.stored)

    def steps(self) -> Array:
        """The errors in ulp of those too large to have cancelled much, each held to the limit."""
        large = self.size >= self.typical / 4
        size, error, pooled = (widen(each[large]) for each in (self.size, self.error, self.pooled))
        # In whole steps of the stored format: against a wider side, the last rounding is not noise.
        step, limits = ulp(size, self._ruler.stored), self._ruler.limits
        in_ulp = np.rint(error / step) * step / (pooled * limits.format.eps)
        return np.asarray(np.minimum(in_ulp, limits.each))

    @property
    def _is_near_top(self) -> bool:
        return self._ruler.typical.largest > float(np.finfo(self.size.dtype).max) / _HEADROOM


class FloatRuler(Ruler):
    def __init__(self, sides: Sides, stored: Format, contract: Precision) -> None:
        super().__init__(sides)
        self.stored, self.limits = stored, limits_for(stored, contract)
        self.flushes = contract.flush_to_zero
        self.typical = Typical(sides, stored)
        self.background_ulp: float | None = None  # if set, the limit for every element
        self._sampled = self.at(self.sample)
        self.mean_ulp = self._mean_ulp()

    def windows(self) -> Iterator[tuple[Window, FloatErrors]]:
        return ((window, self.within(window)) for window in self.sides.windows())

    def within(self, window: Window) -> FloatErrors:
        return FloatErrors(self, window, *self.sides.read(window))

    def at(self, positions: Array) -> FloatErrors:
        return FloatErrors(self, self.sides.index(positions), *self.sides.gather(positions))

    def _mean_ulp(self) -> float:
        steps = self._sampled.steps()
        totals = [(float(steps.sum()), steps.size)]
        if steps.size < _MIN_SAMPLE and self.sample.size < self.sides.size:
            # Large elements are rare, as in a softmax, so the sample has missed them.
            every = (errors.steps() for _, errors in self.windows())
            totals = [(float(each.sum()), each.size) for each in every]
        return math.fsum(total for total, _ in totals) / max(1, sum(n for _, n in totals))

    @cached_property
    def noise(self) -> float:
        """The mean error that cancellation could leave, as a share of the typical size."""
        if not self.typical.reaches_zero:
            return 0.0  # so a small element may be exact in its own right
        # Errors below the last stored bit cannot be seen, but the arithmetic makes them.
        unseen = finest(self.stored, FLOAT32).eps
        return min(self.mean_ulp, self.limits.mean) * self.limits.format.eps + unseen

    def against_background(self) -> "FloatRuler":
        """Against the median error, however large: shows a place that stands out from it."""
        ruler = copy.copy(self)
        sigma = SIGMA_PER_MEAN * float(np.median(self._sampled.in_ulp))
        ruler.background_ulp = max(SIGMAS * sigma, self.limits.each)
        return ruler
