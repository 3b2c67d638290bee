"""A large array as a weighted choice of its elements, so that patterns take fixed memory.

Where the wrong elements lie is known exactly, from their marks. Their values are known from
three samples (wrong, different but not wrong, and equal) and from the extreme elements.
"""

from dataclasses import dataclass

import numpy as np

from ..convert import Array, widen
from ..mapping import take
from .marks import Marks
from .ruler import Ruler
from .scene import Scene, finite

# Between this many quantiles, the gap of two sets of values is known to about a tenth.
_EDGES = 256


@dataclass(frozen=True)
class Stratum:
    positions: Array
    amount: int  # of the elements that these stand for


class Digest(Scene):
    def __init__(
        self, ruler: Ruler, strata: list[Stratum], extremes: Array, marks: tuple[Marks, Marks]
    ) -> None:
        """`strata` are the wrong and the different elements; the equal ones are added here."""
        self._ruler, self._all_marks = ruler, marks
        equal = ruler.sample[ruler.at(ruler.sample).error == 0]
        strata = [*strata, Stratum(equal, ruler.sides.size - sum(each.amount for each in strata))]
        self.positions = _distinct([extremes, *(each.positions for each in strata)])
        self.index = ruler.sides.index(self.positions)
        errors = ruler.at(self.positions)
        super().__init__(errors.difference())
        self.shape = ruler.sides.shape
        # An extreme element stands only for itself.
        is_extreme = np.zeros(self.positions.size, bool)
        is_extreme[np.searchsorted(self.positions, extremes)] = True
        wrong, same = errors.ratio > 1, errors.error == 0
        self.weight = self._weights = np.ones(self.positions.size)
        for stratum, members in zip(strata, (wrong, ~wrong & ~same, same), strict=True):
            if drawn := np.count_nonzero(members & ~is_extreme):
                others = stratum.amount - np.count_nonzero(members & is_extreme)
                self._weights[members & ~is_extreme] = others / drawn

    def _marks(self, masks: tuple[Array, Array]) -> tuple[Marks, Marks]:
        return self._all_marks

    def count(self, mask: Array) -> int:
        return round(float((self._weights * mask).sum()))

    def count_peers(self, peers: Array, region: Array, volume: int) -> int:
        """A small region may hold no sampled element, so the rest of the array lends it one."""
        right = ~self.difference.wrong
        inside = self.count(~right & region)
        total = self.count(right)
        lent = total / self._ruler.sample.size
        lent_peers = lent * self.count(right & peers) / max(total, 1)
        seen = self.count(right & region) + lent
        share = (self.count(right & region & peers) + lent_peers) / seen if seen else 1.0
        return inside + round(share * max(volume - inside, 0))

    def largest_z(self, mask: Array, rank: int) -> float:
        z = self.difference.z[mask]
        order = np.argsort(-z)
        place = int(np.searchsorted(np.cumsum(self._weights[mask][order]), rank, side="right"))
        return float(z[order[min(place, z.size - 1)]])

    def expected_at(self, positions: Array) -> Array:
        sides = self._ruler.sides
        return finite(widen(sides.cast(take(sides.expected, sides.index(positions)))))

    def sorted_gaps(self, actual: Array, expected: Array) -> tuple[float, float, bool]:
        """The gap of two sorted sets is the area between their cumulative distributions."""
        amount = self._all_marks[0].amount
        if actual.size >= amount:
            return super().sorted_gaps(actual, expected)
        quantiles = np.unique(np.sort(expected)[:: max(1, expected.size // _EDGES)])
        # Half way between values, since any noise at all would carry a value across itself.
        widths = np.diff(quantiles)
        edges = quantiles[:-1] + widths / 2
        below = np.zeros((3, edges.size), np.int64)
        for _, errors in self._ruler.windows():
            wrong = errors.ratio > 1
            got, due = (finite(side[wrong].real) for side in (errors.actual, errors.expected))
            for counts, values in zip(below, (got, due[::2], due[1::2]), strict=True):
                counts += np.searchsorted(np.sort(values), edges, side="right")
        got, even, odd = below / amount
        left, halves = np.abs(got - even - odd) @ widths, 2 * np.abs(even - odd) @ widths
        return float(left), float(halves), False


def _distinct(parts: list[Array]) -> Array:
    """As np.unique, which hashes and so takes several times as long."""
    values = np.sort(np.concatenate(parts))
    return np.asarray(values[np.diff(values, prepend=-1) > 0])
