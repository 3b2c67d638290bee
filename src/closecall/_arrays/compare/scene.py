"""The elements among which a pattern is sought. Here they are all of an array; see `Digest`."""

import math
from functools import cached_property

import numpy as np

from ..convert import Array
from ..numerics import finite, widen
from .difference import Difference
from .masks import Marks

# An element within twice the limit may be a stray.
BARELY = 2.0


class Scene:
    def __init__(self, difference: Difference) -> None:
        self.difference = difference
        self.shape: tuple[int, ...] = difference.actual.shape  # of the whole array
        self.weight: Array | float = 1.0  # how many elements each one stands for

    @cached_property
    def positions(self) -> Array:
        """Of each element, in row-major order."""
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    @cached_property
    def index(self) -> tuple[Array, ...]:
        """The coordinates of each element, to be broadcast."""
        return np.indices(self.shape, sparse=True)

    def cores(self) -> list[tuple[Array, Marks]]:
        """The wrong elements; then the same without those that are barely over the limit."""
        masks = self.difference.wrong, self.difference.z > BARELY * self.difference.limit
        wrong, clear = zip(masks, self._marks(masks), strict=True)
        return [wrong, clear] if 0 < clear[1].amount < wrong[1].amount else [wrong]

    def _marks(self, masks: tuple[Array, Array]) -> tuple[Marks, Marks]:
        return Marks.of(masks[0]), Marks.of(masks[1])

    def count(self, mask: Array) -> int:
        return int(np.count_nonzero(mask))

    def count_peers(self, peers: Array, region: Array, volume: int) -> int:
        """Of the `volume` elements in a region."""
        return self.count(peers & region)

    def largest_z(self, mask: Array, rank: int) -> float:
        """Among these elements, the z that `rank` others exceed."""
        z = self.difference.z[mask]
        return float(np.partition(z, z.size - 1 - rank)[z.size - 1 - rank])

    def expected_at(self, positions: Array) -> Array:
        """From anywhere in the whole array, with zero for NaN and infinity."""
        return finite(widen(self.difference.expected.flat[positions]))

    def sorted_gaps(self, actual: Array, expected: Array) -> tuple[float, float, bool]:
        """Given the wrong elements seen here: the gap between all the wrong elements of the two
        sides, that between two halves of the expected side, and whether these are exact.
        """
        end = expected.size // 2 * 2
        return sorted_gap(actual, expected), sorted_gap(expected[:end:2], expected[1:end:2]), True


def sorted_gap(first: Array, second: Array) -> float:
    """The mean distance between two sets of values, once both are sorted."""
    return float(np.abs(np.sort(first) - np.sort(second)).mean())
