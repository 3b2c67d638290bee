"""Gather the pictures of a run, and write its page."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..._core.finding import severity
from ..._messages import compare as measures
from ..._messages import html as words
from ..._messages.report import headline, rows
from ..results.entry import Entry
from ..results.outcome import Outcome
from ..results.writing import printable
from .fields import Field
from .pictures import Pictures, draw

# At about 25 KB each, a page stays small enough to attach to an issue.
MAX_DRAWN = 16


class Page:
    def __init__(self, title: str, has_program: bool) -> None:
        self._title, self._has_program = title, has_program
        self._pictures: dict[int, Pictures | None] = {}  # by the entry's place in the outcome
        self._ranks: dict[int, int] = {}

    def offer(self, place: int, entry: Entry, field: Callable[[], Field] | None) -> None:
        """Drawn now, while its file is open, if it is among the first of the worst so far."""
        rank = -severity(entry.verdict.kind)
        if rank and not any(self._ranks.values()):
            rank = 1  # the first failure may be the cause of all the others
        if len(self._ranks) == MAX_DRAWN:
            least = min(self._ranks, key=lambda each: (self._ranks[each], -each))
            if rank <= self._ranks[least]:
                return
            del self._ranks[least], self._pictures[least]
        with np.errstate(all="ignore"):
            self._pictures[place] = draw(field(), entry.verdict) if field else None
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
            pictures={place: self._pictures[place] for place in sorted(shown)},
            words=words,
            measures=measures,
            headline=headline,
            rows=rows,
            fields=asdict,
        )
