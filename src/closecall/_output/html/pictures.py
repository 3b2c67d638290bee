"""All the pictures of one array, from one pass over its errors."""

import math
from dataclasses import dataclass

import numpy as np

from ..._messages import html as words
from ..._verdict import Verdict
from . import grids, maps
from .colours import Colours
from .fields import Field
from .histogram import Chart, Histogram
from .maps import Map


@dataclass(frozen=True)
class Pictures:
    maps: list[Map]
    strips: list[Map]
    legend: list[tuple[list[str], str]]
    chart: Chart | None


def draw(field: Field, verdict: Verdict) -> Pictures | None:
    """None for one element or none, of which the verdict says all that there is."""
    if 0 in field.shape or not grids.long_axes(field.shape):
        return None
    overview, profiles = grids.overview(field.shape), grids.profiles(field.shape)
    histogram = Histogram(field.yardstick) if field.yardstick else None
    highest, worst = 0.0, []
    for window in field.windows():
        ratio, size = field.read(window)
        for grid in (overview, *profiles):
            grid.add(window, ratio)
        if histogram:
            histogram.add(ratio, size)
        if (peak := float(ratio.max())) > highest:
            local = np.unravel_index(ratio.argmax(), ratio.shape)
            highest, worst = peak, [int(i) + s.start for i, s in zip(local, window, strict=True)]
    colours = Colours(overview.worst)
    near = _close_up(field, verdict, worst) if highest > 1 else None
    drawn = [maps.draw(overview, colours, near.rows.window if near else None)]
    drawn[0].caption = words.overview(
        field.shape, field.output, overview.rows.step, overview.columns.step
    )
    if near:
        drawn.append(maps.draw(near, colours))
        spans = [(span.start, span.stop - 1) for span in near.rows.window]
        drawn[1].caption = words.close_up(spans, near.rows.step, near.columns.step)
    strips = [maps.strip(grid, colours) for grid in profiles]
    legend = colours.legend(is_integer=histogram is None)
    return Pictures(drawn, strips, legend, histogram.chart() if histogram else None)


def _close_up(field: Field, verdict: Verdict, worst: list[int]) -> grids.Grid | None:
    """None if it would show half as much as the overview, or more."""
    ranges = verdict.where.ranges if verdict.where else None
    near = grids.close_up(field.shape, worst, ranges if len(ranges or ()) == len(worst) else None)
    if 2 * near.rows.length * near.columns.length >= math.prod(field.shape):
        return None
    near.add(near.rows.window, field.read(near.rows.window)[0])
    return near
