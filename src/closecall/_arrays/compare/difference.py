"""Two arrays, and how far apart rounding alone may put them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..._core.finding import Ranges
from ..._core.formats import Format
from ..._core.thresholds import CLEARLY_BEYOND
from ..convert import Array
from ..numerics import count, finite, is_same, norm, widen
from .masks import MaskSummary, bounds


@dataclass(frozen=True)
class Difference:
    """Holds every element. Its subclass `ElementSample` holds some elements of a large array."""

    actual: Array  # float64 or complex128; integers keep their dtype
    expected: Array  # the same shape and dtype
    sigma: Array  # the RMS error that rounding may give each element; 0 where it gives none
    limit: float  # an element further off than this many sigma is wrong
    format: Format | None  # that `actual` was stored in; None for integers

    # For each element that is held

    @cached_property
    def error(self) -> Array:
        """Zero where both hold the same NaN or infinity, and infinite where only one does."""
        actual, expected = self.actual, self.expected
        with np.errstate(invalid="ignore", over="ignore"):
            same = is_same(actual, expected)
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

    @property
    def clearly_wrong(self) -> Array:
        return np.asarray(self.z > CLEARLY_BEYOND * self.limit)

    @property
    def positions(self) -> Array:
        """In the row-major order of the whole array."""
        return np.arange(self.actual.size).reshape(self.shape)

    @property
    def index(self) -> tuple[Array, ...]:
        """The coordinates in the whole array, to be broadcast."""
        return np.indices(self.shape, sparse=True)

    @property
    def weight(self) -> Array | float:
        """How many elements of the whole array each one stands for."""
        return 1.0

    def pick(self, whole: Array) -> Array:
        """The same elements of another array."""
        return whole

    # For the whole array. A mask is over the elements that are held.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.actual.shape

    @property
    def wrong_count(self) -> int:
        return count(self.wrong)

    @property
    def wrong_share(self) -> float:
        return self.wrong_count / math.prod(self.shape)

    @property
    def ranges(self) -> Ranges | None:
        """The first and last wrong index along each axis."""
        return bounds(self.wrong)

    @property
    def figures(self) -> dict[str, Any]:
        """The numbers that a report prints.

        As in `assert_close`, the maxima are over the wrong elements if there are any.
        `relative_error` leaves out NaN and infinity, and is None if all that was expected is zero.
        """
        error, size = np.abs(self.error).ravel(), np.abs(widen(self.expected)).ravel()
        counted = self.wrong.ravel() if self.wrong.any() else error > 0
        with np.errstate(all="ignore"):
            relative = np.where(np.isinf(error[counted]), np.inf, error[counted] / size[counted])
        is_finite = np.isfinite(error) & np.isfinite(size)
        scale = norm(size[is_finite])
        return {
            "mismatched": self.wrong_count,
            "total": math.prod(self.shape),
            "max_abs": float(error[counted].max(initial=0)),
            "max_rel": float(relative.max(initial=0)),
            "relative_error": norm(error[is_finite]) / scale if scale else None,
            "worst": self._worst(error) if counted.any() else None,
        }

    def _worst(self, error: Array) -> dict[str, Any]:
        z = self.z.ravel()
        # Where sigma is zero every error is infinitely many sigma, so size breaks the tie.
        held = int(np.argmax(np.where(z == z.max(), error, -1.0)))
        return {
            "index": [int(np.broadcast_to(at, self.z.shape).flat[held]) for at in self.index],
            "actual": self.actual.item(held),
            "expected": self.expected.item(held),
        }

    def wrong_summaries(self) -> tuple[MaskSummary, MaskSummary]:
        """Where the wrong elements lie, and where the clearly wrong ones do."""
        return MaskSummary.of(self.wrong), MaskSummary.of(self.clearly_wrong)

    def non_finite(self) -> tuple[dict[str, int], Ranges | None]:
        """The counts of `non_finite_mismatches`, and the bounds of its mask."""
        mask, counts = non_finite_mismatches(self.actual, self.expected, self.wrong)
        return counts, bounds(mask)

    def count(self, mask: Array) -> int:
        return count(mask)

    def count_within(self, mask: Array, region: Array, volume: int) -> int:
        """Among the `volume` elements of a region. The mask holds every wrong element."""
        return count(mask & region)

    def largest_z(self, mask: Array, rank: int) -> float:
        """Among these elements, the z that `rank` others exceed."""
        z = self.z[mask]
        return float(np.partition(z, z.size - 1 - rank)[z.size - 1 - rank])

    def expected_at(self, positions: Array) -> Array:
        """With zero for NaN and infinity."""
        return finite(widen(self.expected.flat[positions]))

    def wasserstein_distances(self, actual: Array, expected: Array) -> tuple[float, float, bool]:
        """Between the two sides' wrong elements; between two halves of the expected ones; and
        whether these are exact. The arguments are the values of the wrong elements that are held.
        """
        end = expected.size // 2 * 2
        halves = wasserstein(expected[:end:2], expected[1:end:2])
        return wasserstein(actual, expected), halves, True


def wasserstein(first: Array, second: Array) -> float:
    """The mean distance between two sets of values, once both are sorted."""
    return float(np.abs(np.sort(first) - np.sort(second)).mean())


def non_finite_mismatches(
    actual: Array, expected: Array, wrong: Array
) -> tuple[Array, dict[str, int]]:
    """The wrong elements that are not finite on both sides, and what `actual` holds there."""
    is_finite, is_nan = np.isfinite(actual), np.isnan(actual)
    mask = np.asarray(wrong & ~(is_finite & np.isfinite(expected)))
    kinds = {"nans": is_nan, "infinities": ~is_finite & ~is_nan, "finite": is_finite}
    return mask, {name: count(mask & is_kind) for name, is_kind in kinds.items()}
