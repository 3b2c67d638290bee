"""Two arrays, and how far apart rounding alone may put them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..._core.finding import Ranges
from ..._core.formats import Format
from ..convert import Array
from ..numerics import norm, widen
from .masks import bounds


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

    @property
    def figures(self) -> dict[str, Any]:
        return figures(self)

    def pick(self, whole: Array) -> Array:
        """The same elements of another array."""
        return whole


def strays(actual: Array, expected: Array, wrong: Array) -> tuple[Array, dict[str, Any]]:
    """The wrong elements that are not finite on both sides, and how many hold what."""
    finite, nan = np.isfinite(actual), np.isnan(actual)
    odd = np.asarray(wrong & ~(finite & np.isfinite(expected)))
    holding = {"nans": nan, "infinities": ~finite & ~nan, "finite": finite}
    return odd, {name: int(np.count_nonzero(odd & mask)) for name, mask in holding.items()}


def figures(difference: Difference) -> dict[str, Any]:
    """The numbers that a report prints.

    As in `assert_close`, the maxima are over the wrong elements if there are any.
    `relative_error` leaves out NaN and infinity, and is None if all that was expected is zero.
    """
    error, size = np.abs(difference.error).ravel(), np.abs(widen(difference.expected)).ravel()
    wrong = difference.wrong.ravel()
    counted = wrong if wrong.any() else error > 0
    with np.errstate(all="ignore"):
        relative = np.where(np.isinf(error[counted]), np.inf, error[counted] / size[counted])
    finite = np.isfinite(error) & np.isfinite(size)
    scale = norm(size[finite])
    return {
        "mismatched": int(np.count_nonzero(wrong)),
        "total": int(error.size),
        "max_abs": float(error[counted].max(initial=0)),
        "max_rel": float(relative.max(initial=0)),
        "relative_error": norm(error[finite]) / scale if scale else None,
        "worst": _worst(difference, error) if counted.any() else None,
    }


def _worst(difference: Difference, error: Array) -> dict[str, Any]:
    z = difference.z.ravel()
    # Where sigma is zero every error is infinitely many sigma, so size breaks the tie.
    position = int(np.argmax(np.where(z == z.max(), error, -1.0)))
    index = np.unravel_index(position, difference.actual.shape)
    return {
        "index": [int(each) for each in index],
        "actual": _scalar(difference.actual[index]),
        "expected": _scalar(difference.expected[index]),
    }


def _scalar(element: Any) -> Any:
    return element.item() if isinstance(element, np.generic) else element
