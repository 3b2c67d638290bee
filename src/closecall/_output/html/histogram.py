"""How many errors there are of each size, beside the widest noise that would pass."""

import math
from dataclasses import dataclass

import numpy as np

from ..._arrays.convert import Array
from ..._messages import html as words
from .errors import ErrorUnit
from .heatmaps import Tick

# A bar for each doubling. The first and the last take in all that is beyond them; a float64
# error as large as its element is 2^52 ulp.
_LOWEST, _HIGHEST = -6, 56
_WIDTH, _HEIGHT = 768, 170
_MAX_TICKS = 12


@dataclass(frozen=True)
class HistogramBar:
    left: float
    width: float
    top: float
    top_of_wrong: float
    tip: str


@dataclass(frozen=True)
class HistogramChart:
    bars: list[HistogramBar]
    curve: list[tuple[float, float]]
    limit: float
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    unit: ErrorUnit
    width: int = _WIDTH
    height: int = _HEIGHT


class Histogram:
    """Slot 0 is no error, the last is NaN or infinity, and slot n ends at 2^(_LOWEST + n - 1)."""

    def __init__(self, unit: ErrorUnit) -> None:
        self._unit = unit
        self._all, self._wrong = np.zeros((2, _HIGHEST - _LOWEST + 3), np.int64)

    def add(self, ratio: Array, size: Array) -> None:
        size = size.ravel()
        # One step down, so that an error of just the limit is in the bar before the limit.
        below = np.clip(size, 2.0**_LOWEST, 2.0**_HIGHEST).view(f"i{size.itemsize}") - 1
        real = np.finfo(size.dtype)
        slots = ((below >> real.nmant) + (real.minexp + 1 - _LOWEST)) * (size > 0) + np.isinf(size)
        self._all += np.bincount(slots, minlength=self._all.size)
        self._wrong += np.bincount(slots[ratio.ravel() > 1], minlength=self._all.size)

    def chart(self) -> HistogramChart | None:
        """None if there is no error to count."""
        if not self._all[1:].any():
            return None
        total, limit = int(self._all.sum()), math.log2(self._unit.limit) - _LOWEST + 1
        last = int(max(np.flatnonzero(self._all[:-1]).max(initial=0), math.ceil(limit) + 2))
        # The bars for no error and for NaN stand apart from the others, by one bar's width.
        step = _WIDTH / (last + 2 + 2 * bool(self._all[-1]))
        decades = math.ceil(math.log10(total + 1))

        def height(count: float) -> float:
            """A count of one stands half a decade tall."""
            return _HEIGHT * min(1, 1 - (math.log10(max(count, 1e-9)) + 0.5) / (decades + 0.5))

        places = {0: 0, **{n: n + 1 for n in range(1, last + 1)}, self._all.size - 1: last + 3}
        bars = [
            HistogramBar(
                place * step + 1, step - 2, height(count), height(self._wrong[n]), self._tip(n)
            )
            for n, place in places.items()
            if (count := self._all[n])
        ]
        every = math.ceil(last / _MAX_TICKS)
        x_ticks = [(step / 2, "0")] + [
            ((n + 2) * step, words.size(_end(n)))
            for n in range(1, last + 1)
            if (n + _LOWEST - 1) % every == 0
        ]
        x_ticks += [((last + 3.5) * step, "NaN")] * bool(self._all[-1])
        y_ticks = [(height(10**n), words.size(10**n)) for n in range(0, decades + 1)]
        curve = [(x * step, height(total * share)) for x, share in self._expected(last, total)]
        return HistogramChart(bars, curve, (limit + 2) * step, x_ticks, y_ticks, self._unit)

    def _expected(self, last: int, total: int) -> list[tuple[float, float]]:
        """The share due in each bar, as the corners of a staircase that ends on the floor."""
        above, corners = self._unit.share_above, []
        for n in range(1, last + 1):
            share = above(_end(n - 1) if n > 1 else 0) - above(_end(n))
            corners += [(n + 1.0, share), (n + 2.0, share)]
            if total * above(_end(n - 1)) < 0.1:
                return corners[:-1]
        return corners

    def _tip(self, slot: int) -> str:
        end = 0 if slot == 0 else math.inf if slot == self._all.size - 1 else _end(slot)
        return words.bar(int(self._all[slot]), int(self._wrong[slot]), end, self._unit.name)


def _end(slot: int) -> float:
    return 2.0 ** (_LOWEST + slot - 1)
