"""A grid as a heat map, with the array's own indices along its sides.

Errors are pale within the limit and hot beyond it, so that lightness alone tells them apart.
"""

import base64
import math
from dataclasses import dataclass, field
from io import BytesIO

import numpy as np
from PIL import Image, ImageColor

from ..._arrays.convert import Array
from ..._arrays.windows import Window
from ..._messages import html as words
from .errors import HUGE
from .grids import CELLS, Grid, GridAxis, power_of_two

Tick = tuple[float, str]

_EQUAL, _OUTSIDE, _NOT_FINITE = "#f7f9fb", "#ffffff", "#4a148c"
_WITHIN = {1 / 16: "#e6edf4", 1 / 4: "#d6e2ee", 1.0: "#bfd2e6"}
# From ColorBrewer's YlOrRd.
_OVER = ("#feb24c", "#fd8d3c", "#fc4e2a", "#e31a1c", "#800026")
# Pixels. Two maps fit side by side on a laptop.
_SIZE, _LARGEST_CELL, _STRIP = 384, 32, (768, 16)
_CHARACTER, _LINE = 7, 44  # the room that a label takes: for each character, and downwards
# So few small cells could be overlooked, and get a ring each.
_RINGED, _SMALL_CELL = 12, 8
_SMALLEST_FRAME = 14


class ColourScale:
    """The hot end is stretched to the worst error, so that a tile shows on a bad background."""

    def __init__(self, worst: Array) -> None:
        # In sigma, a `HUGE` error has been divided by a limit of up to ten.
        top = float(worst[worst < HUGE / 100].max(initial=1))
        growth = max(2.0, top ** (1 / len(_OVER)))
        self._over = [float(f"{growth**power:.0e}") for power in range(1, len(_OVER))]
        self._highest = float(worst[np.isfinite(worst)].max(initial=0))
        # The most that each colour stands for.
        self._edges = [0, *_WITHIN, *self._over, 2 * HUGE, math.inf]
        self._has_non_finite = bool(np.isinf(worst).any())

    def image(self, cells: Array) -> str:
        """A pixel for each cell, as a data URL. NaN is a cell past the end of the array."""
        image = Image.fromarray(np.searchsorted(self._edges, cells).astype(np.uint8))
        palette = (_EQUAL, *_WITHIN.values(), *_OVER, _NOT_FINITE, _OUTSIDE)
        image.putpalette([part for colour in palette for part in ImageColor.getrgb(colour)])
        image.save(png := BytesIO(), "PNG", optimize=True)
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    def legend(self, is_integer: bool) -> list[tuple[list[str], str]]:
        if is_integer:
            return [([_EQUAL], words.EQUAL), ([_OVER[-1]], words.DIFFERENT)]
        over = zip(_OVER, (1.0, *self._over), strict=True)
        return [
            ([_EQUAL], words.EQUAL),
            (list(_WITHIN.values()), words.WITHIN),
            *(([colour], words.over(times)) for colour, times in over if self._highest > times),
            *[([_NOT_FINITE], words.NOT_FINITE)] * self._has_non_finite,
        ]


@dataclass
class Heatmap:
    image: str
    width: float
    height: float
    image_size: tuple[float, float]  # the last cell may reach past the end of the array
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    x_title: str
    y_title: str
    caption: str = ""
    rings: list[tuple[float, float]] = field(default_factory=list)
    frame: tuple[float, float, float, float] | None = None

    @property
    def margin(self) -> int:
        return 30 + _CHARACTER * max((len(label) for _, label in self.y_ticks), default=0)


def draw_strip(grid: Grid, colours: ColourScale) -> Heatmap:
    side, (width, height) = grid.columns, _STRIP
    width = min(width, side.cells * _LARGEST_CELL)
    size = width * side.cells * side.step / side.length, height
    ticks = _ticks(side, width, across=True)
    return Heatmap(
        colours.image(grid.worst), width, height, size, ticks, [], "", words.axes(side.axes)
    )


def draw_map(grid: Grid, colours: ColourScale, framed: Window | None = None) -> Heatmap:
    """`framed` is a part of the array to draw a frame round."""
    cells = _wrapped(grid.worst[0]) if grid.wraps else grid.worst
    width, height = (min(_SIZE, count * _LARGEST_CELL) for count in reversed(cells.shape))
    if grid.wraps:
        height = min(height, len(cells) * max(width / cells.shape[1], _SMALL_CELL))
    lay_out = _lay_out_lines if grid.wraps else _lay_out_table
    drawn = lay_out(
        grid, cells, Heatmap(colours.image(cells), width, height, (0, 0), [], [], "", "")
    )
    cell = np.divide(drawn.image_size, cells.shape[::-1])
    over = np.argwhere(cells > 1)[:, ::-1]
    if len(over) <= _RINGED and cell.min() < _SMALL_CELL:
        drawn.rings = _rings((over + 0.5) * cell)
    if framed and not drawn.rings:
        drawn.frame = _frame(grid, framed, drawn, cells.shape[1])
    return drawn


def _rings(points: Array) -> list[tuple[float, float]]:
    """One for each cluster."""
    rings = []
    while len(points):
        is_near = np.hypot(*(points - points[0]).T) <= _SMALL_CELL
        x, y = points[is_near].mean(axis=0)
        rings.append((float(x), float(y)))
        points = points[~is_near]
    return rings


def _wrapped(line: Array) -> Array:
    width = min(line.size, CELLS, max(16, power_of_two(math.sqrt(line.size))))
    return np.pad(line, (0, -line.size % width), constant_values=np.nan).reshape(-1, width)


def _lay_out_table(grid: Grid, cells: Array, drawn: Heatmap) -> Heatmap:
    rows, columns = grid.rows, grid.columns
    drawn.image_size = (
        drawn.width * columns.cells * columns.step / columns.length,
        drawn.height * rows.cells * rows.step / rows.length,
    )
    drawn.x_ticks = _ticks(columns, drawn.width, across=True)
    drawn.y_ticks = _ticks(rows, drawn.height, across=False)
    drawn.x_title, drawn.y_title = words.axes(columns.axes), words.axes(rows.axes)
    return drawn


def _lay_out_lines(grid: Grid, cells: Array, drawn: Heatmap) -> Heatmap:
    """The index of an element is its row's label plus its column's."""
    side, (rows, columns) = grid.columns, cells.shape
    start, line = side.index(0)[0], columns * side.step
    drawn.image_size = drawn.width, drawn.height
    drawn.x_ticks = _ticks(GridAxis((0,), (slice(0, line),)), drawn.width, across=True)
    drawn.x_title = words.axes(side.axes)
    if rows > 1 or start:
        drawn.x_ticks = [(x, f"+{label}") for x, label in drawn.x_ticks]
        ticks = _ticks(GridAxis((0,), (slice(0, rows),)), drawn.height, across=False)
        drawn.y_ticks = [(y, str(start + int(row) * line)) for y, row in ticks]
        drawn.x_title, drawn.y_title = words.ALONG_THE_ROW, words.row_starts(side.axes[0])
    return drawn


def _ticks(side: GridAxis, pixels: float, across: bool) -> list[Tick]:
    """As many as fit, at round indices, each in the middle of its element."""
    longest = len(words.index(side.index(side.length - 1)))
    room = _CHARACTER * (longest + 2) if across else min(_LINE, pixels / min(side.length, 16))
    least = side.length * min(room / pixels, 1)
    if not across and room < _LINE / 2:
        least = side.length * _LINE / 2 / pixels
    step = min((each for each in _round_steps(side.lengths) if each >= least), default=side.length)
    skipped = -side.index(0)[0] % step if len(side.axes) == 1 else 0
    return [
        ((offset + 0.5) / side.length * pixels, words.index(side.index(offset)))
        for offset in range(skipped if skipped < side.length else 0, side.length, step)
    ]


def _round_steps(lengths: list[int]) -> list[int]:
    """Powers of two along one dimension that keep in step with the dimensions before it."""
    return [
        math.prod(lengths[place + 1 :]) << power
        for place, length in enumerate(lengths)
        for power in range(length.bit_length())
        if place == 0 or length % (1 << power) == 0
    ]


def _frame(
    grid: Grid, framed: Window, drawn: Heatmap, width: int
) -> tuple[float, float, float, float]:
    """Left, top, width and height, widened to be seen."""
    sides = grid.columns, grid.rows
    ends = [side.offsets(framed)[[0, -1]] + np.array([0, 1]) for side in sides]
    across, down = (each / side.length for each, side in zip(ends, sides, strict=True))
    if grid.wraps:
        lines = ends[0] / (width * grid.columns.step)
        first, end = math.floor(lines[0]), math.ceil(lines[1])
        across = lines - first if end - first == 1 else np.array([0, 1])
        down = np.array([first, end]) / math.ceil(grid.columns.cells / width)
    spans = across * drawn.width, down * drawn.height
    sizes = [max(float(span[1] - span[0]) + 2, _SMALLEST_FRAME) for span in spans]
    left, top = (float(span.mean()) - size / 2 for span, size in zip(spans, sizes, strict=True))
    return left, top, sizes[0], sizes[1]
