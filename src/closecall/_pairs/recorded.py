"""Choose how two recorded sides are judged, from how much of each can be seen."""

import torch

from .._precision import Request
from .._tape.settings import settings_kept
from .._verdict import Verdict
from .both import judge_both
from .comparison import Comparison
from .hearing import Court
from .opaque import judge_opaque
from .sides import Sight, sides_of


def judge_recorded(comparison: Comparison, request: Request) -> Verdict | None:
    """None if neither side says what the result should be."""
    court = Court(comparison.history, request)
    with settings_kept(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.set_default_device(None)
        sides = sides_of(comparison)
        if not sides[0].tensor.numel():
            return None
        if max(side.sight for side in sides) <= Sight.GIVEN:
            verdict = judge_both(sides, comparison, court)
            if verdict is not None:
                return verdict
        # Of two that are equally clear, the second is the one that a test calls expected.
        reference, kernel = sorted(
            sides, key=lambda side: (side.sight, not side.computes, side.name != "expected")
        )
        if reference.sight == Sight.NONE or not reference.computes:
            return None
        return judge_opaque(kernel, reference, comparison, court)
