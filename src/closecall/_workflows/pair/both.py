"""Both sides are PyTorch code. Each has an exact result of its own, and these come first."""

import math
from dataclasses import replace
from typing import Any

from ..._analysis.equivalence import (
    equivalence_tolerance,
    exact_result,
    first_divergence,
    typed_digits,
)
from ..._analysis.error_model.noise import finite
from ..._analysis.error_model.rules import is_primitive
from ..._analysis.validity import distance
from ..._core.formats import FLOAT64, coarsest
from ..._program.ir import Node, Program, Source
from ..._program.lower import lower
from ..._program.settings import replaying
from ..._verdict import Finding, Verdict
from .assessing import Hearing, PairContext, where_of
from .comparison import Comparison
from .conclusion import conclude
from .inputs import from_shared_inputs
from .rulings import overruled, with_note
from .sides import Side, Traceability, unshared_draw
from .stability import beside_formula, unless_stagnant

# A difference in the mathematics that is a smaller share than this of what the test saw is not
# why it failed, and not worth a verdict: an epsilon of 1e-6 for 1e-5, in bfloat16.
_NEGLIGIBLE = 1 / 64
# The exact replay's own rounding is this many times smaller than the sides', at the very least.
_REPLAY_MARGIN = 16


def judge_both(
    sides: tuple[Side, Side], comparison: Comparison, context: PairContext
) -> Verdict | None:
    """None if they differ, and one has tensors of unknown origin that may be why."""
    first, second = both = from_shared_inputs(*sides)
    with replaying():
        lowered = [lower(side.program, is_primitive) for side in both]
        exact = [exact_result(program) for program in lowered]
        gap, seen = distance(*exact), distance(first.tensor, second.tensor)
        differs = gap > 0 and gap > _equivalence_tolerance(sides, both, lowered, exact, context)
        size = float(finite(exact[1] * 1.0).norm())
    share = gap / size if size else math.inf
    if differs and any(side.traceability != Traceability.CLEAR for side in sides):
        return None
    hearings = [
        unless_stagnant(context.hear(first, second, first), first),
        unless_stagnant(context.hear(second, first, second), second),
    ]
    if differs and _may_be_a_tie(hearings):
        differs = False
    if differs and all(each.verdict for each in hearings) and (step := _quantiser(lowered, gap)):
        name = str(step.results[0].dtype).removeprefix("torch.")
        kind, cause = ("rounding", None) if step.source.is_declared else ("precision-loss", name)
        facts, where = {"format": name, "gap": share}, where_of(step.source)
        verdict = overruled(
            hearings[0].verdict, Finding(kind, cause, "quantised", facts, False, where)
        )
        return conclude(both, hearings, comparison, verdict)
    if differs and gap >= _NEGLIGIBLE * min(seen, size or seen):
        with replaying():
            places = first_divergence(lowered[0], lowered[1], share)
        verdict = _other_mathematics(sides, context.hear(first, second, second), places, share)
        return conclude(both, hearings, comparison, verdict)
    for index in (0, 1):
        if all(hearing.verdict for hearing in hearings):
            side, other = both[index], both[1 - index]
            hearings[index] = beside_formula(
                hearings[index], side, other, hearings[1 - index], context
            )
    verdict = conclude(both, hearings, comparison)
    if differs:
        return with_note(verdict, "slightly_other_mathematics", gap=share)
    declared = [node for side in both for node in side.casts.declared]
    if verdict and (cast := next(iter(declared), None)):
        dtype = str(cast.results[0].dtype).removeprefix("torch.")
        return with_note(verdict, "declared_cast", dtype=dtype, **_place(cast.source))
    return verdict


def _equivalence_tolerance(
    whole: tuple[Side, Side],
    sides: tuple[Side, Side],
    lowered: list[Program],
    exact: list[Any],
    context: PairContext,
) -> float:
    """How far apart the exact results of the same mathematics may be."""
    working = coarsest(*(side.working for side in sides))
    # A number that was read out of a tensor has only that tensor's digits.
    reads_floats = any(map(context.reads_floats, sides))
    constants = working if reads_floats else typed_digits(working)
    total = 0.0
    for index, (side, program) in enumerate(zip(sides, lowered, strict=True)):
        shared = set(lowered[1 - index].leaves)
        own = [
            v
            for v in program.leaves
            if v not in shared
            and (v.role == "constant" or whole[index].traceability == Traceability.GIVEN)
        ]
        total += equivalence_tolerance(program, exact[index], own, constants)
        if side.tensor.is_floating_point() or side.tensor.is_complex():
            error = float(finite(side.tensor.to(exact[index].dtype) - exact[index]).norm())
            error = max(
                error * FLOAT64.eps / working.eps, FLOAT64.eps * float(finite(exact[index]).norm())
            )
            total += _REPLAY_MARGIN * error
    return total


def _quantiser(lowered: list[Program], gap: float) -> Node | None:
    """A cast to 8 bits, if the exact results agree without all such casts."""

    def skip(node: Node, args: tuple[Any, ...], _: object) -> list[Any] | None:
        return [args[0]] if node.name == "closecall::quantise" else None

    steps = [n for each in lowered for n in each.nodes if n.name == "closecall::quantise"]
    with replaying():
        left = distance(*(exact_result(each, skip) for each in lowered)) if steps else gap
    return min(steps, key=lambda n: n.source.is_declared) if left < _NEGLIGIBLE**2 * gap else None


def _may_be_a_tie(hearings: list[Hearing]) -> bool:
    """Two ways to sort or to round may settle equal values differently, and both be right."""
    return any(
        each.measurement
        and each.measurement.can_jump
        and each.measurement.reference_stats[0].limit_ratio <= 1
        for each in hearings
    )


def _other_mathematics(
    sides: tuple[Side, Side], crossed: Hearing, places: list[Source | None], share: float
) -> Verdict:
    verdict = crossed.verdict
    if draw := unshared_draw(*sides):
        finding = Finding("ill-posed", "random", "own_draws", where=where_of(draw.source))
        return overruled(verdict, finding)
    if verdict.cause == "kink":
        return verdict
    # The test's own lines hold the reference more often than the fault.
    place = min(filter(None, places), key=lambda each: each.is_declared, default=None)
    facts = {
        "gap": share,
        "parting": {side.name: _place(at) for side, at in zip(sides, places, strict=True) if at},
    }
    is_named = verdict.kind == "bug" and verdict.cause and verdict.confidence == "firm"
    if is_named:
        facts["looks_like"] = verdict.summary
    ranges = verdict.where.ranges if verdict.where and verdict.kind == "bug" else None
    where = replace(where_of(place, ranges=ranges), op=None)
    cause = verdict.cause if is_named else "formula"
    is_firm = not verdict and verdict.kind != "undecided"
    return overruled(verdict, Finding("bug", cause, "other_mathematics", facts, is_firm, where))


def _place(source: Source) -> dict[str, Any]:
    return {"op": source.op, "file": source.file, "line": source.line}
