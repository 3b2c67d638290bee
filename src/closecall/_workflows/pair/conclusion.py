"""One verdict from the hearings of both sides: who is wrong, or else what tolerance they need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._analysis.error_model.noise import finite
from ..._analysis.tolerance import derive
from ..._core.formats import round_up
from ..._output.results.grouping import severity
from ..._program.execute import widen
from ..._program.settings import replaying
from ..._verdict import Finding, Verdict
from .assessing import Hearing
from .comparison import Comparison
from .rulings import both_not_finite, overruled
from .sides import Side

# Above this many elements read and written, a second look under "strict" would take minutes.
_MAX_TIGHTENED_WORK = 2**29
# These speak of a reference and a kernel, where a test has two sides of equal standing.
_SINGLE_SIDED = ("relative_error", "rms_z")


def conclude(
    sides: Sequence[Side],
    hearings: Sequence[Hearing | None],
    comparison: Comparison,
    settled: Verdict | None = None,
    opaque: str | None = None,
) -> Verdict:
    """A side with no hearing was measured in the other's, and found right."""
    heard = {side.name: each for side, each in zip(sides, hearings, strict=True) if each}
    worst = min(heard.values(), key=_weight)
    verdict = worst.verdict if settled is None else settled
    if settled is None and all(each.verdict for each in heard.values()):
        hearings = _tightened(hearings)
    facts = {
        side.name: _facts(hearing, hearings[1 - index], side, side.name == opaque)
        for index, (side, hearing) in enumerate(zip(sides, hearings, strict=True))
    }
    evidence = {k: v for k, v in verdict.evidence.items() if k not in _SINGLE_SIDED}
    verdict = replace(verdict, evidence=evidence | {"sides": facts})
    if settled is not None or any(each.fit is None for each in heard.values()):
        return verdict
    model = _model(sides, hearings)
    with replaying():
        derived = model.tolerance
        rtol, atol = comparison.rtol, comparison.atol
        chance = None if rtol is None or atol is None else model.chance_of_failing(rtol, atol)
    if not verdict:  # narrow operands, which the user may choose to keep
        return replace(verdict, tolerance=derived)
    firm = verdict.confidence == "firm"
    is_whole = not (sides[0].tensor.is_floating_point() or sides[0].tensor.is_complex())
    if is_whole or any(side.measurement.needed_amplified_samples for side in model.sides):
        return overruled(verdict, Finding("rounding", None, "near_tie", firm=firm))
    if not _passes(sides, comparison.equal_nan):
        return both_not_finite(verdict)
    present = {"rtol": comparison.rtol, "atol": comparison.atol, "chance": chance}
    if not rtol:  # the test may have room for only one number
        largest = float(finite(widen(sides[1].tensor).abs()).max())
        present["bound"] = round_up(derived.atol + derived.rtol * largest)
    verdict = overruled(
        verdict, Finding("rounding", None, "both_right", {"present": present}, firm)
    )
    resolution = max(side.measurement.resolution or 0 for side in model.sides) or None
    return replace(verdict, tolerance=derived, resolution=resolution)


def _weight(hearing: Hearing) -> tuple[int, bool]:
    """The surest of two faults counts, and the less sure of two passes."""
    verdict = hearing.verdict
    return severity(verdict.kind), (verdict.confidence == "firm") == bool(verdict)


def _facts(
    own: Hearing | None, other: Hearing | None, side: Side, is_opaque: bool
) -> dict[str, Any]:
    stat = own.stat if own else other.other_stat if other else None
    return {
        "kind": own.verdict.kind if own else "rounding",
        "opaque": is_opaque,
        # An input or a constant, as in a round trip or a test of a statistic.
        "fixed": not side.computes and (not is_opaque or all(v.size == 1 for v in side.private)),
        "error": stat and stat.relative_error,
        "rms_z": stat and stat.rms_z,
    }


def _tightened(hearings: Sequence[Hearing | None]) -> list[Hearing | None]:
    def tighten(hearing: Hearing | None) -> Hearing | None:
        if not (hearing and hearing.fit and hearing.fit.program.work < _MAX_TIGHTENED_WORK):
            return hearing
        with replaying():
            fit = derive.tightened(hearing.fit, alone=all(hearings))
        return replace(hearing, measurement=fit, fit=fit)

    return list(map(tighten, hearings))


def _model(sides: Sequence[Side], hearings: Sequence[Hearing | None]) -> derive.ToleranceModel:
    fits = [each.fit if each else None for each in hearings]
    noise = []
    for fit, other in zip(fits, fits[::-1], strict=True):
        reference_side = fit or other
        assert reference_side is not None
        noise.append(
            derive.SideNoise(
                reference_side, reference_side.stats if fit else reference_side.reference_stats
            )
        )
    return derive.ToleranceModel((noise[0], noise[1]), [(sides[0].tensor, sides[1].tensor)])


def _passes(sides: Sequence[Side], equal_nan: bool) -> bool:
    """Only NaN and infinity can be beyond a tolerance that was fitted to these very values."""
    first, second = (side.tensor for side in sides)
    is_odd = ~(first.isfinite() & second.isfinite())
    dtype = torch.promote_types(widen(first[is_odd]).dtype, widen(second[is_odd]).dtype)
    return torch.allclose(first[is_odd].to(dtype), second[is_odd].to(dtype), equal_nan=equal_nan)
