"""A formula that cancels, or that adds in 16 bits step by step, is within its own rounding.

What it loses shows only beside something else: the other side's formula, or the least that the
inputs' own rounding must cost any formula.
"""

import math
from dataclasses import replace
from typing import Any

from ..._analysis.error_model.conditioning import BEYOND_CONDITIONING, with_rounded_inputs
from ..._analysis.error_model.noise import round_to
from ..._analysis.validity import longest_sum
from ..._core.finding import Finding, Where
from ..._core.formats import coarsest, format_of
from ..._core.thresholds import explains
from ..._program.execute import Results, evaluate, run_exact
from ..._program.ir import Node
from ..._program.settings import replaying
from ..._program.tensors import distance, finite
from .assessing import PairContext, SideFinding
from .sides import Side

# Calibrated: sigma fits the noisiest correct kernel, so another formula for the same thing is
# rarely this many times above it; and one that is this far above has lost five bits.
_NOISIER, _UNSTABLE = 4.0, 32.0
# Budget: each of these looks takes two replays that are not chunked.
_MAX_WORK = 2**28


def beside_formula(
    own: SideFinding, side: Side, other: Side, theirs: SideFinding, context: PairContext
) -> SideFinding:
    """`side` has passed its own assessment, and `other` computes the same thing."""
    is_narrower = side.working.eps > other.working.eps
    there = theirs.other_stat
    if there is None or there.rms_z < _NOISIER or is_narrower or not other.computes:
        return own
    # Once more, since the other side may have run in a wider dtype than its formula needs.
    if (crossed := context.measure(side, other)) is None:
        return own
    profile, stat = crossed.profilers[0].profile(), crossed.stats[0]
    allowed = float(finite(finite(profile.sigma).norm() / finite(profile.size).norm()))
    # In the norm too: elements near zero may be far out in sigma, and matter to nobody.
    times = min(stat.rms_z, stat.relative_error / max(allowed, side.format.unit))
    if times < _NOISIER:
        return own
    finding = context.assess(side, other, other).finding
    if finding.kind == "precision-loss" and (finding.firm or times > 2 * _NOISIER):
        return replace(own, finding=replace(finding, where=Where()), fit=None)
    if times < _UNSTABLE:
        return replace(
            own, finding=own.finding.with_note("noisier_formula", casts_doubt=True, times=times)
        )
    return _unstable(own, times)


def beside_conditioning(assessed: SideFinding, side: Side) -> SideFinding | None:
    """A finding on `side`, if it is far less exact than the opaque result that has passed."""
    own, theirs, measurement = assessed.other_stat, assessed.stat, assessed.measurement
    if not (own and theirs and measurement) or measurement.program.work > _MAX_WORK:
        return None
    format, program = coarsest(side.working, side.format), measurement.program
    if own.relative_error < BEYOND_CONDITIONING * max(theirs.relative_error, format.unit / 2):
        return None
    with replaying():
        (exact,) = evaluate(program)
        least = distance(with_rounded_inputs(program, format)[0], exact)
    # One op may add in any order, and a plain loop over n terms loses about sqrt(n) / 4 more.
    room = 1.0 if format.is_half else max(1.0, math.sqrt(longest_sum(program)) / 4)
    least = max(least, format.unit / 2 * float(finite(exact).norm()))
    times = distance(side.tensor, exact) / (least * room) if least else 0.0
    if times < BEYOND_CONDITIONING:
        return None
    return _unstable(_swapped(assessed), times)


def unless_stagnant(own: SideFinding, side: Side) -> SideFinding:
    """The samples round without bias. A running sum that is stored in 16 bits stalls instead."""
    measurement = own.measurement
    if own.finding.kind not in ("bug", "undecided") or not side.working.is_half:
        return own
    if measurement is None or measurement.program.work > _MAX_WORK:
        return own

    def stored(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results | None:
        format = format_of(node.results[0].dtype) if len(node.outputs) == 1 else None
        return [round_to(run_exact(node, args, kwargs)[0], format)] if format else None

    with replaying():
        exact, rounded = (evaluate(measurement.program, each)[0] for each in (None, stored))
        error, residual = distance(side.tensor, exact), distance(side.tensor, rounded)
    if not explains(residual, error) or error == math.inf:
        return own
    name = side.working.name
    facts = {"place": "intermediate", "format": name, "what": "all", "step": None}
    finding = Finding(
        "precision-loss",
        name,
        "narrow_intermediate",
        facts | {"explained": 1 - residual / error},
        True,
    )
    return replace(own, finding=own.finding.overruled_by(finding))


def _unstable(own: SideFinding, times: float) -> SideFinding:
    finding = Finding("precision-loss", "unstable-algorithm", "unstable_formula", {"times": times})
    return replace(own, finding=replace(own.finding.overruled_by(finding), notes=()), fit=None)


def _swapped(assessed: SideFinding) -> SideFinding:
    """The same measurements, from the other side's point of view."""
    assert assessed.measurement is not None
    seen = assessed.measurement
    return replace(
        assessed, measurement=replace(seen, stats=seen.reference_stats, reference_stats=seen.stats)
    )
