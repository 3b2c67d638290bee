"""Fold an array of any rank and size into a small grid. A cell keeps its worst element."""

import math
from dataclasses import dataclass

import numpy as np

from ..._arrays.convert import Array
from ..._arrays.windows import Window, whole
from ..._core.finding import Ranges

# Cells along a side, so that each has three pixels or more.
CELLS = 128
# A last dimension shorter than this, as in a 7 x 7 feature map, joins the one before it.
_NARROW = 16
# Elements along a side of a close-up: with nothing to frame, and around a 256 x 256 tile.
_NEARBY, _WIDEST = 32, 512


@dataclass(frozen=True)
class GridAxis:
    """Some dimensions of a window, counted through in row-major order along one side."""

    axes: tuple[int, ...]
    window: Window
    most: int = CELLS

    @property
    def lengths(self) -> list[int]:
        return [self.window[axis].stop - self.window[axis].start for axis in self.axes]

    @property
    def length(self) -> int:
        return math.prod(self.lengths)

    @property
    def step(self) -> int:
        """Elements in a cell: a power of two, so that aligned tiles fill whole cells."""
        return power_of_two(self.length / self.most)

    @property
    def cells(self) -> int:
        return -(-self.length // self.step)

    def offsets(self, window: Window) -> Array:
        offsets = np.zeros(1, np.intp)
        for axis, length in zip(self.axes, self.lengths, strict=True):
            along = np.arange(window[axis].start, window[axis].stop) - self.window[axis].start
            offsets = (offsets[:, None] * length + along).ravel()
        return offsets

    def index(self, offset: int) -> list[int]:
        local = np.unravel_index(offset, self.lengths)
        return [int(i) + self.window[axis].start for i, axis in zip(local, self.axes, strict=True)]


class Grid:
    """Dimensions that are on neither side are pooled away."""

    def __init__(self, rows: GridAxis, columns: GridAxis) -> None:
        self.rows, self.columns = rows, columns
        self.worst = np.zeros((rows.cells, columns.cells))

    @property
    def wraps(self) -> bool:
        """Whether one long line is to be laid out like text."""
        return not self.rows.axes and self.columns.most > CELLS

    def add(self, window: Window, ratio: Array) -> None:
        shown = (*self.rows.axes, *self.columns.axes)
        if others := tuple(a for a, n in enumerate(ratio.shape) if a not in shown and n > 1):
            ratio = ratio.max(axis=others)
        rows, columns = (side.offsets(window) // side.step for side in (self.rows, self.columns))
        table, filled = ratio.reshape(rows.size, columns.size), list[Array]()
        for axis, cells in ((1, columns), (0, rows)):
            starts = np.flatnonzero(np.diff(cells, prepend=-1))
            table = np.maximum.reduceat(table, starts, axis)
            filled.insert(0, cells[starts])
        self.worst[np.ix_(*filled)] = np.maximum(self.worst[np.ix_(*filled)], table)


def power_of_two(least: float) -> int:
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()


def long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(shape) if length > 1)


def overview(shape: tuple[int, ...]) -> Grid:
    axes = long_axes(shape)
    split = len(axes) - 1
    while split > 1 and math.prod(shape[axes[split] :]) < _NARROW:
        split -= 1
    return _grid(whole(shape), axes[:split], axes[split:])


def profiles(shape: tuple[int, ...]) -> list[Grid]:
    """A strip for each dimension, where the overview has had to merge some."""
    axes, window = long_axes(shape), whole(shape)
    return [Grid(GridAxis((), window), GridAxis((axis,), window)) for axis in axes if len(axes) > 2]


def close_up(shape: tuple[int, ...], worst: list[int], ranges: Ranges | None) -> Grid:
    """In the last two dimensions, around the fault or its worst element."""
    axes = long_axes(shape)[-2:]
    most, least = (_WIDEST, _NEARBY) if len(axes) == 2 else (_WIDEST**2, _NEARBY**2)
    window = [slice(index, index + 1) for index in worst]
    for axis in axes:
        first, last = ranges[axis] if ranges else (worst[axis], worst[axis])
        if last - first >= most * 3 // 4 or not first <= worst[axis] <= last:
            first = last = worst[axis]
        width = min(most, max(least, power_of_two(2 * (last - first + 1))))
        # On a multiple of an eighth of the width, so that the ticks are round numbers.
        start = min((first + last + 1 - width) // 2, shape[axis] - width * 7 // 8)
        start = max(0, start // (width // 8) * (width // 8))
        start += width // 8 * (start + width <= last)
        window[axis] = slice(start, min(start + width, shape[axis]))
    return _grid(tuple(window), axes[:-1], axes[-1:])


def _grid(window: Window, rows: tuple[int, ...], columns: tuple[int, ...]) -> Grid:
    return Grid(GridAxis(rows, window), GridAxis(columns, window, CELLS if rows else CELLS**2))
