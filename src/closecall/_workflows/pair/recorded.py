"""Choose how two recorded sides are judged, from how much of each can be seen."""

from collections.abc import Callable
from contextlib import suppress

import torch

from ..._core.errors import TraceError
from ..._core.finding import Finding
from ..._precision import PrecisionSpec
from ..._program.settings import settings_kept
from .assessing import PairContext, SideFinding
from .both import judge_both
from .comparison import Comparison
from .opaque import judge_opaque
from .sides import Side, Traceability, sides_of


def judge_recorded(
    comparison: Comparison,
    precision: PrecisionSpec,
    watch: Callable[[Side, SideFinding], None] = lambda side, found: None,
) -> Finding | None:
    """None if neither side says what the result should be."""
    context = PairContext(comparison.history, precision, watch)
    with settings_kept(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.set_default_device(None)
        sides = sides_of(comparison)
        if not sides[0].tensor.numel():
            return None
        if max(side.traceability for side in sides) <= Traceability.GIVEN:
            with suppress(TraceError):  # the side that cannot be replayed counts as opaque
                if (finding := judge_both(sides, comparison, context)) is not None:
                    return finding
        # Of two that are equally clear, the second is the one that a test calls expected.
        references = [
            side for side in sides if side.traceability != Traceability.NONE and side.computes
        ]
        references.sort(key=lambda side: (side.traceability, side.name != "expected"))
        for reference in references:
            kernel = sides[reference is sides[0]]
            try:
                return judge_opaque(kernel, reference, comparison, context)
            except TraceError:
                if reference is references[-1]:
                    raise
        return None
