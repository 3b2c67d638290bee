"""Combine the findings on both sides: who is wrong, or else what tolerance they need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._analysis.measure.measurement import Measurement
from ..._analysis.tolerance import derive
from ..._core.finding import Finding, combine
from ..._core.formats import round_up
from ..._program.settings import replaying
from ..._program.tensors import finite, widen
from .assessing import SideFinding
from .comparison import BOTH_NOT_FINITE, Comparison
from .sides import Side

# Above this many elements read and written, a second look under "strict" would take minutes.
_MAX_TIGHTENED_WORK = 2**29
# These speak of a reference and a kernel, where a test has two sides of equal standing.
_SINGLE_SIDED = ("relative_error", "rms_z")


def conclude(
    sides: Sequence[Side],
    findings: Sequence[SideFinding | None],
    comparison: Comparison,
    settled: Finding | None = None,
    opaque: str | None = None,
) -> Finding:
    """A side with no finding of its own was measured in the other's, and found right."""
    assessed = list(filter(None, findings))
    # The surest of two faults counts, and the less sure of two passes.
    finding = settled or combine([each.finding for each in assessed], lambda f: f.firm == f.passes)
    if settled is None and finding.passes:
        findings = _tightened(findings)
    by_side = {
        side.name: _facts(found, findings[1 - index], side, side.name == opaque)
        for index, (side, found) in enumerate(zip(sides, findings, strict=True))
    }
    facts = {key: fact for key, fact in finding.facts.items() if key not in _SINGLE_SIDED}
    finding = replace(finding, facts=facts | {"sides": by_side})
    if settled is not None or any(each.fit is None for each in assessed):
        return finding
    model = _model(sides, findings)
    with replaying():
        if not finding.passes:  # narrow operands, which the user may choose to keep
            return replace(finding, tolerance=model.tolerance)
        return _both_right(finding, sides, model, comparison)


def _both_right(
    finding: Finding, sides: Sequence[Side], model: derive.ToleranceModel, comparison: Comparison
) -> Finding:
    is_whole = not (sides[0].tensor.is_floating_point() or sides[0].tensor.is_complex())
    if is_whole or any(side.measurement.needed_amplified_samples for side in model.sides):
        return finding.overruled_by(Finding("rounding", None, "near_tie", firm=finding.firm))
    if not _agree_where_not_finite(sides, comparison.equal_nan):
        return finding.overruled_by(BOTH_NOT_FINITE)
    rtol, atol, derived = comparison.rtol, comparison.atol, model.tolerance
    chance = None if rtol is None or atol is None else model.chance_of_failing(rtol, atol)
    present = {"rtol": rtol, "atol": atol, "chance": chance}
    if not rtol:  # the test may have room for only one number
        largest = float(finite(widen(sides[1].tensor).abs()).max())
        present["bound"] = round_up(derived.atol + derived.rtol * largest)
    right = Finding("rounding", None, "both_right", {"present": present}, finding.firm)
    resolution = max(side.measurement.resolution or 0 for side in model.sides) or None
    return replace(finding.overruled_by(right), tolerance=derived, resolution=resolution)


def _facts(
    own: SideFinding | None, other: SideFinding | None, side: Side, is_opaque: bool
) -> dict[str, Any]:
    stat = own.stat if own else other.other_stat if other else None
    return {
        "kind": own.finding.kind if own else "rounding",
        "opaque": is_opaque,
        # An input or a constant, as in a round trip or a test of a statistic.
        "fixed": not side.computes and (not is_opaque or all(v.size == 1 for v in side.private)),
        "error": stat and stat.relative_error,
        "rms_z": stat and stat.rms_z,
    }


def _tightened(findings: Sequence[SideFinding | None]) -> list[SideFinding | None]:
    def tighten(found: SideFinding | None) -> SideFinding | None:
        if not (found and found.fit and found.fit.program.work < _MAX_TIGHTENED_WORK):
            return found
        with replaying():
            fit = derive.tightened(found.fit, alone=all(findings))
        return replace(found, measurement=fit, fit=fit)

    return list(map(tighten, findings))


def _model(sides: Sequence[Side], findings: Sequence[SideFinding | None]) -> derive.ToleranceModel:
    def noise(own: Measurement | None, other: Measurement | None) -> derive.SideNoise:
        fit = own or other
        assert fit is not None
        return derive.SideNoise(fit, fit.stats if own else fit.reference_stats)

    first, second = (each.fit if each else None for each in findings)
    seen = [(sides[0].tensor, sides[1].tensor)]
    return derive.ToleranceModel((noise(first, second), noise(second, first)), seen)


def _agree_where_not_finite(sides: Sequence[Side], equal_nan: bool) -> bool:
    """Only NaN and infinity can be beyond a tolerance that was fitted to these very values."""
    first, second = (side.tensor for side in sides)
    is_odd = ~(first.isfinite() & second.isfinite())
    dtype = torch.promote_types(widen(first[is_odd]).dtype, widen(second[is_odd]).dtype)
    return torch.allclose(first[is_odd].to(dtype), second[is_odd].to(dtype), equal_nan=equal_nan)
