"""Choose how two recorded sides are judged, from how much of each can be seen."""

from collections.abc import Callable
from contextlib import suppress

import torch

from ..._core.errors import CannotFollow
from ..._precision import Request
from ..._program.settings import settings_kept
from ..._verdict import Verdict
from .assessing import Court, Hearing
from .both import judge_both
from .comparison import Comparison
from .opaque import judge_opaque
from .sides import Side, Sight, sides_of


def judge_recorded(
    comparison: Comparison, request: Request, watch: Callable[[Side, Hearing], None] | None = None
) -> Verdict | None:
    """None if neither side says what the result should be."""
    court = Court(comparison.history, request, watch)
    with settings_kept(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.set_default_device(None)
        sides = sides_of(comparison)
        if not sides[0].tensor.numel():
            return None
        if max(side.sight for side in sides) <= Sight.GIVEN:
            with suppress(CannotFollow):  # the side that cannot be replayed counts as opaque
                if (verdict := judge_both(sides, comparison, court)) is not None:
                    return verdict
        # Of two that are equally clear, the second is the one that a test calls expected.
        references = [side for side in sides if side.sight != Sight.NONE and side.computes]
        references.sort(key=lambda side: (side.sight, side.name != "expected"))
        for reference in references:
            kernel = sides[reference is sides[0]]
            try:
                return judge_opaque(kernel, reference, comparison, court)
            except CannotFollow:
                if reference is references[-1]:
                    raise
        return None
