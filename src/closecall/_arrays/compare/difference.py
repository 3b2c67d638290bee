"""Two arrays, and how far apart rounding alone may put them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._core.finding import Ranges
from ..._core.formats import Format
from ..convert import Array
from .marks import bounds


@dataclass(frozen=True)
class Difference:
    actual: Array  # float64 or complex128; integers keep their dtype
    expected: Array  # the same shape and dtype
    sigma: Array  # the RMS error that rounding may give each element; 0 where it gives none
    limit: float  # an element further off than this many sigma is wrong
    format: Format | None  # that `actual` was stored in; None for integers

    @cached_property
    def error(self) -> Array:
        """Zero where both hold the same NaN or infinity, and infinite where only one does."""
        actual, expected = self.actual, self.expected
        with np.errstate(invalid="ignore", over="ignore"):
            same = (actual == expected) | ((actual != actual) & (expected != expected))
            if actual.dtype.kind in "biu":
                gap = actual.astype(np.float64) - expected.astype(np.float64)
                return np.where(same, 0.0, np.where(gap == 0, 1.0, gap))
            gap = actual - expected
            return np.where(same, 0, np.where(np.isfinite(gap), gap, np.inf))

    @cached_property
    def z(self) -> Array:
        """The size of each error in sigma."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ratio = np.abs(self.error) / self.sigma
        return np.where(self.error == 0, 0.0, np.where(np.isnan(ratio), np.inf, ratio))

    @cached_property
    def wrong(self) -> Array:
        return np.asarray(self.z > self.limit)

    # An `Excerpt` answers these for elements that it does not hold, too.

    @property
    def wrong_amount(self) -> int:
        return int(np.count_nonzero(self.wrong))

    @property
    def wrong_share(self) -> float:
        return float(self.wrong.mean())

    @property
    def ranges(self) -> Ranges | None:
        """The first and last wrong index along each axis."""
        return bounds(self.wrong)

    def pick(self, whole: Array) -> Array:
        """The same elements of another array."""
        return whole
