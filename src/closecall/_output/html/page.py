"""Draw the plots of each array in one pass over its errors, and put them on a page."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..._core.finding import WORST_FIRST, severity
from ..._messages import compare as measures
from ..._messages import html as words
from ..._messages.report import headline, rows
from ..._verdict import Verdict
from ..results.entry import Entry
from ..results.outcome import Outcome
from ..results.writing import printable
from . import grids, heatmaps
from .errors import ErrorField
from .heatmaps import ColourScale, Heatmap
from .histogram import Histogram, HistogramChart

# At about 25 KB each, a page stays small enough to attach to an issue.
MAX_DRAWN = 16


class Page:
    def __init__(self, title: str, has_program: bool) -> None:
        self._title, self._has_program = title, has_program
        self._plots: dict[int, _Plots | None] = {}  # by the entry's place in the outcome
        self._ranks: dict[int, int] = {}

    def offer(self, place: int, entry: Entry, field: Callable[[], ErrorField] | None) -> None:
        """Drawn now, while its file is open, if it is among the first of the worst so far."""
        rank = severity("rounding") - severity(entry.verdict.kind)
        if rank and not any(self._ranks.values()):
            rank = len(WORST_FIRST)  # the first failure may be the cause of all the others
        if len(self._ranks) == MAX_DRAWN:
            least = min(self._ranks, key=lambda each: (self._ranks[each], -each))
            if rank <= self._ranks[least]:
                return
            del self._ranks[least], self._plots[least]
        with np.errstate(all="ignore"):
            self._plots[place] = _draw_plots(field(), entry.verdict) if field else None
        self._ranks[place] = rank

    def render(self, outcome: Outcome) -> str:
        environment = Environment(
            loader=PackageLoader("closecall._output.html"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=lambda value: round(value, 1) if isinstance(value, float) else value,
        )
        environment.filters["printable"] = printable
        # Beside a failure, the picture of a pass is only in the way.
        shown = [place for place, rank in self._ranks.items() if rank] or list(self._ranks)
        return environment.get_template("page.html").render(
            title=self._title,
            has_program=self._has_program,
            outcome=outcome,
            names=measures.short_names([entry.test for entry in outcome.entries]),
            plots={place: self._plots[place] for place in sorted(shown)},
            words=words,
            measures=measures,
            headline=headline,
            rows=rows,
            fields=asdict,
        )


@dataclass(frozen=True)
class _Plots:
    maps: list[Heatmap]
    strips: list[Heatmap]
    legend: list[tuple[list[str], str]]
    chart: HistogramChart | None


def _draw_plots(field: ErrorField, verdict: Verdict) -> _Plots | None:
    """None for one element or none, of which the verdict says all that there is."""
    if 0 in field.shape or not grids.long_axes(field.shape):
        return None
    overview, profiles = grids.overview(field.shape), grids.profiles(field.shape)
    histogram = Histogram(field.unit) if field.unit else None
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
    colours = ColourScale(overview.worst)
    near = _close_up(field, verdict, worst) if highest > 1 else None
    drawn = [heatmaps.draw_map(overview, colours, near.rows.window if near else None)]
    drawn[0].caption = words.overview(
        field.shape, field.output, overview.rows.step, overview.columns.step
    )
    if near:
        drawn.append(heatmaps.draw_map(near, colours))
        spans = [(span.start, span.stop - 1) for span in near.rows.window]
        drawn[1].caption = words.close_up(spans, near.rows.step, near.columns.step)
    strips = [heatmaps.draw_strip(grid, colours) for grid in profiles]
    legend = colours.legend(is_integer=histogram is None)
    return _Plots(drawn, strips, legend, histogram.chart() if histogram else None)


def _close_up(field: ErrorField, verdict: Verdict, worst: list[int]) -> grids.Grid | None:
    """None if it would show half as much as the overview, or more."""
    ranges = verdict.where.ranges if verdict.where else None
    near = grids.close_up(field.shape, worst, ranges if len(ranges or ()) == len(worst) else None)
    if 2 * near.rows.length * near.columns.length >= math.prod(field.shape):
        return None
    near.add(near.rows.window, field.read(near.rows.window)[0])
    return near
