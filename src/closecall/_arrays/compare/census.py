"""Count and place the wrong elements of two arrays, and keep enough of them for a pattern."""

import copy
import heapq
import math
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._core.finding import Ranges
from ..convert import Array
from ..sides import Window, positions_in
from .digest import Digest, Stratum
from .marks import Marks, whole
from .measures import figures, norm, strays
from .ruler import SMALL, Errors, Ruler
from .scene import BARELY, Scene, finite

# Every element of a 128 x 128 tile is kept; beyond that, at least half as many.
_KEPT = 1 << 14
# Below this rate, trying random positions is quicker than listing those that qualify.
_SPARSE = 1 / 16
# The largest errors of this many windows show the tail that a sample is too small to reach.
_PEAKS = 1024
# 16 MB of flags. Along a longer axis a span is still found, but not a scattered choice.
_LONGEST = 1 << 24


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

    def stratum(self) -> Stratum:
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
