"""Count and place the wrong elements of two arrays, and keep enough of them for a pattern."""

import copy
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._core.finding import Ranges
from ..convert import Array
from ..numerics import finite, norm, widen
from ..windows import Sides, Window, positions_in, take, whole, within
from .difference import Difference, figures, strays
from .error_scale import SMALL, Errors, Ruler
from .masks import Marks
from .scene import BARELY, Scene

# Every element of a 128 x 128 tile is kept; beyond that, at least half as many.
_KEPT = 1 << 14
# Below this rate, trying random positions is quicker than listing those that qualify.
_SPARSE = 1 / 16
# The largest errors of this many windows show the tail that a sample is too small to reach.
_PEAKS = 1024
# 16 MB of flags. Along a longer axis a span is still found, but not a scattered choice.
_LONGEST = 1 << 24
# Between this many quantiles, the gap of two sets of values is known to about a tenth.
_EDGES = 256
Pieces = Callable[[], Iterator[tuple[Window, Difference]]]


class _Reservoir:
    """An even random choice of the elements offered, thinned whenever it grows too large."""

    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        self._shape, self._random = shape, np.random.default_rng(seed)
        self._parts, self._held, self._rate = [np.empty(0, np.intp)], 0, 1.0
        self._amount = 0

    def add(self, window: Window, mask: Array) -> None:
        amount = int(np.count_nonzero(mask))
        if not amount:
            return
        self._amount += amount
        if self._rate < _SPARSE:
            tries = self._random.poisson(self._rate * mask.size)
            local = self._random.integers(mask.size, size=tries)
            local = local[mask.ravel()[local]]
        else:
            local = self._thinned(np.flatnonzero(mask), self._rate)
        if local.size:
            self._parts.append(positions_in(window, local, self._shape))
            self._held += local.size
        while self._held > _KEPT:
            self._parts = [self._thinned(np.concatenate(self._parts), 0.5)]
            self._held, self._rate = self._parts[0].size, self._rate / 2

    def _thinned(self, positions: Array, rate: float) -> Array:
        return positions if rate == 1 else positions[self._random.random(positions.size) < rate]

    def stratum(self) -> "Stratum":
        return Stratum(np.concatenate(self._parts), self._amount)


class Census:
    """Give it every window, then read `scene` and `figures`."""

    def __init__(self, ruler: Ruler) -> None:
        self.ruler, shape = ruler, ruler.sides.actual.shape
        self.wrong, self._clear = Marks(shape, _LONGEST), Marks(shape, _LONGEST)
        # The wrong elements that are not finite on both sides.
        self.strays, self.stray_counts = Marks(shape, 0), Counter[str]()
        self._reservoirs = _Reservoir(shape, seed=1), _Reservoir(shape, seed=2)
        self.is_sampled = ruler.sides.size > SMALL
        self._records: dict[str, tuple[tuple[bool, float], Window, int]] = {}
        self._peaks: list[tuple[float, int]] = []
        self._error_norm = self._size_norm = 0.0

    @classmethod
    def of(cls, ruler: Ruler) -> "Census":
        census = cls(ruler)
        for window, errors in ruler.windows():
            census.add(window, errors)
        return census

    def add(self, window: Window, errors: Errors) -> None:
        peak = int(errors.ratio.argmax())
        worst, wrong = float(errors.ratio.flat[peak]), errors.ratio > 1
        self.wrong.add(window, wrong)
        if not self.is_sampled:
            return
        if not errors.is_finite:
            odd, counts = strays(errors.actual, errors.expected, wrong)
            self.strays.add(window, odd)
            self.stray_counts.update(counts)
        if worst > BARELY:
            self._clear.add(window, errors.ratio > BARELY)
        if worst > 0:
            self._reservoirs[0].add(window, wrong)
            self._reservoirs[1].add(window, (errors.error > 0) & ~wrong)
            self._add_peak(worst, self._position(window, peak))
            self._add_error_records(window, errors, wrong if worst > 1 else None)
        # A shift shows in how far the extreme values have moved.
        for name, side in (("actual", errors.actual), ("expected", errors.expected)):
            values = side.real if errors.is_finite else finite(side.real)
            high, low = int(values.argmax()), int(values.argmin())
            self._record(f"highest {name}", float(values.flat[high]), window, high)
            self._record(f"lowest {name}", -float(values.flat[low]), window, low)
        error, size = errors.error, errors.size
        if not errors.is_finite:
            error, size = finite(error), size * np.isfinite(error)
        self._error_norm = math.hypot(self._error_norm, norm(error) if worst else 0.0)
        self._size_norm = math.hypot(self._size_norm, norm(size))

    def _add_peak(self, ratio: float, position: int) -> None:
        push = heapq.heappush if len(self._peaks) < _PEAKS else heapq.heappushpop
        push(self._peaks, (ratio, -position))

    def _add_error_records(self, window: Window, errors: Errors, wrong: Array | None) -> None:
        """The elements that `figures` takes its maxima from."""
        if wrong is None and self.wrong.amount:
            return
        error = errors.error if wrong is None else errors.error * wrong
        relative = error / np.clip(errors.size, np.finfo(error.dtype).tiny, np.inf)
        for name, values in (("absolute", error), ("relative", relative)):
            local = int(values.argmax())
            self._record(name, float(values.flat[local]), window, local, wrong is not None)

    def _record(
        self, name: str, value: float, window: Window, local: int, is_wrong: bool = False
    ) -> None:
        if name not in self._records or (is_wrong, value) > self._records[name][0]:
            self._records[name] = (is_wrong, value), window, local

    def _position(self, window: Window, local: int) -> int:
        return int(positions_in(window, np.array([local]), self.wrong.shape)[0])

    @cached_property
    def scene(self) -> Scene:
        sides = self.ruler.sides
        if not self.is_sampled:
            seen = self.ruler.within(whole(self.wrong.shape)).difference()
            arrays = {name: getattr(seen, name) for name in ("actual", "expected", "sigma")}
            return Scene(replace(seen, **{k: v.reshape(sides.shape) for k, v in arrays.items()}))
        strata = [reservoir.stratum() for reservoir in self._reservoirs]
        return Digest(self.ruler, strata, self._extremes(), (self.wrong, self._clear))

    def _extremes(self) -> Array:
        records = [self._position(window, local) for _, window, local in self._records.values()]
        return np.array(records + [-position for _, position in self._peaks])

    def held(self) -> Array:
        """The positions so far of which the scene may want the values."""
        return np.concatenate(
            [self._extremes(), *(r.stratum().positions for r in self._reservoirs)]
        )

    def under(self, ruler: Ruler) -> "Census":
        """The same counts, with the values to be read by another ruler."""
        twin = copy.copy(self)
        twin.ruler = ruler
        return twin

    @property
    def ranges(self) -> Ranges | None:
        return (self.wrong.ranges or None) if self.ruler.sides.shape else None

    @cached_property
    def figures(self) -> dict[str, Any]:
        """As `measures.figures` of the whole arrays."""
        seen = figures(self.scene.difference)
        if not self.is_sampled:
            return seen
        if worst := seen["worst"]:
            (row,) = worst["index"]
            worst["index"] = [int(each[row]) for each in self.scene.index]
        return seen | {
            "mismatched": self.wrong.amount,
            "total": self.ruler.sides.size,
            "relative_error": self._error_norm / self._size_norm if self._size_norm else None,
        }


# A large array as a weighted choice of its elements, so that patterns take fixed memory.
#
# Where the wrong elements lie is known exactly, from their marks. Their values are known from
# three samples (wrong, different but not wrong, and equal) and from the extreme elements.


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


@dataclass(frozen=True)
class Excerpt(Difference):
    """Its arrays hold a choice of the elements. Counts and places are those of them all."""

    census: Census

    @classmethod
    def of(cls, census: Census) -> "Excerpt":
        seen = census.scene.difference
        return cls(seen.actual, seen.expected, seen.sigma, seen.limit, seen.format, census)

    @property
    def wrong_amount(self) -> int:
        return self.census.wrong.amount

    @property
    def wrong_share(self) -> float:
        return self.wrong_amount / self.census.ruler.sides.size

    @property
    def ranges(self) -> Ranges | None:
        return self.census.ranges

    @property
    def figures(self) -> dict[str, Any]:
        return self.census.figures

    def pick(self, whole: Array) -> Array:
        return whole[self.census.scene.index]


def scene_of(difference: Difference) -> Scene:
    return difference.census.scene if isinstance(difference, Excerpt) else Scene(difference)


class DifferenceSampler:
    """`stand_in` is near enough to the expected array to tell where a value has been moved from."""

    def __init__(self, actual: Array, stand_in: Array) -> None:
        self._sides = Sides(actual, stand_in)
        self._ruler = _Recollection(self._sides)
        self._census = Census(self._ruler)

    @np.errstate(all="ignore")
    def add(self, window: Window, piece: Difference) -> None:
        self._census.add(window, _Measured(piece))
        self._ruler.remember(window, piece, self._census.held())

    @np.errstate(all="ignore")
    def sample(self, pieces: Pieces) -> Excerpt:
        """Once every piece has been added. Only a search for reordered values reads them again."""
        return Excerpt.of(self._census.under(self._ruler.reading(pieces)))


class _Measured(Errors):
    def __init__(self, piece: Difference) -> None:
        super().__init__(piece.actual, piece.expected)
        self._piece = piece
        self.error, self.ratio = np.abs(piece.error), piece.z / piece.limit
        with np.errstate(all="ignore"):
            self.is_finite = bool(np.isfinite(piece.actual.sum() + piece.expected.sum()))
        if not self.is_finite:
            self.size = np.nan_to_num(self.size, posinf=0.0)

    def difference(self) -> Difference:
        return self._piece


class _Recollection(Ruler):
    """Knows only the elements that it was told to remember, and its own even sample."""

    def __init__(self, sides: Sides, pieces: Pieces | None = None) -> None:
        super().__init__(sides)
        self._pieces = pieces
        self._parts: list[tuple[Array, Difference]] = []

    def reading(self, pieces: Pieces) -> "_Recollection":
        twin = _Recollection(self.sides, pieces)
        twin._parts = self._parts
        return twin

    def remember(self, window: Window, piece: Difference, held: Array) -> None:
        positions = np.concatenate([held, self.sample])
        inside, local = within(window, self.sides.index(positions))
        self._parts.append((positions[inside], _elements(piece, local)))

    def at(self, positions: Array) -> Errors:
        known = np.concatenate([each for each, _ in self._parts])
        order = np.argsort(known)
        chosen = order[np.searchsorted(known, positions, sorter=order)]
        pieces = [piece for _, piece in self._parts]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(p, name) for p in pieces]) for name in _ARRAYS
        }
        return _Measured(_elements(replace(pieces[0], **joined), chosen))

    def windows(self) -> Iterator[tuple[Window, Errors]]:
        assert self._pieces is not None
        return ((window, _Measured(piece)) for window, piece in self._pieces())


_ARRAYS = ("actual", "expected", "sigma")


def _elements(piece: Difference, index: Array | tuple[Array, ...]) -> Difference:
    return replace(piece, **{name: getattr(piece, name)[index] for name in _ARRAYS})
