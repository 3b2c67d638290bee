"""Both sides are PyTorch code. Each has an exact result of its own, and these come first."""

from dataclasses import replace
from typing import Any

from ..._analysis.equivalence import Equivalence
from ..._core.finding import Finding
from ..._core.formats import coarsest
from ..._program.ir import Node, Program, Source, Value
from .assessing import PairContext, SideFinding, where_of
from .comparison import Comparison
from .conclusion import conclude
from .inputs import from_shared_inputs
from .sides import Side, Traceability, unshared_draw
from .stability import beside_formula, unless_stagnant


def judge_both(
    sides: tuple[Side, Side], comparison: Comparison, context: PairContext
) -> Finding | None:
    """None if they differ, and one has tensors of unknown origin that may be why."""
    first, second = both = from_shared_inputs(*sides)
    working = coarsest(first.working, second.working)
    exact = Equivalence.of([side.program for side in both], [side.tensor for side in both], working)
    tables = list(map(_own_tables, sides, exact.programs, exact.programs[::-1]))
    differs = exact.differ(tables, working, any(map(context.reads_floats, both)))
    if differs and any(side.traceability != Traceability.CLEAR for side in sides):
        return None
    findings = [
        unless_stagnant(context.assess(first, second, first), first),
        unless_stagnant(context.assess(second, first, second), second),
    ]
    differs = differs and not _may_be_a_tie(findings)
    if differs and all(each.passes for each in findings) and (cast := exact.quantiser()):
        settled = findings[0].finding.overruled_by(_quantised(cast, exact.share))
        return conclude(both, findings, comparison, settled)
    if differs and not exact.is_negligible:
        settled = _other_mathematics(sides, context.assess(first, second, second).finding, exact)
        return conclude(both, findings, comparison, settled)
    for own, other in ((0, 1), (1, 0)):
        if all(each.passes for each in findings):
            findings[own] = beside_formula(
                findings[own], both[own], both[other], findings[other], context
            )
    finding = conclude(both, findings, comparison)
    if differs:
        return finding.with_note("slightly_other_mathematics", gap=exact.share)
    if finding.passes and (declared := [*first.casts.declared, *second.casts.declared]):
        return finding.with_note(
            "declared_cast", dtype=_dtype(declared[0]), **_place(declared[0].source)
        )
    return finding


def _own_tables(side: Side, program: Program, other: Program) -> list[Value]:
    shared, is_given = set(other.leaves), side.traceability == Traceability.GIVEN
    return [v for v in program.leaves if v not in shared and (v.role == "constant" or is_given)]


def _dtype(cast: Node) -> str:
    return str(cast.results[0].dtype).removeprefix("torch.")


def _quantised(cast: Node, share: float) -> Finding:
    kind, cause = (
        ("rounding", None) if cast.source.is_declared else ("precision-loss", _dtype(cast))
    )
    facts = {"format": _dtype(cast), "gap": share}
    return Finding(kind, cause, "quantised", facts, where=where_of(cast.source))


def _may_be_a_tie(findings: list[SideFinding]) -> bool:
    """Two ways to sort or to round may settle equal values differently, and both be right."""
    return any(
        each.measurement
        and each.measurement.can_jump
        and each.measurement.reference_stats[0].limit_ratio <= 1
        for each in findings
    )


def _other_mathematics(sides: tuple[Side, Side], crossed: Finding, exact: Equivalence) -> Finding:
    """`crossed` is the finding on the first side, against the program of the second."""
    if draw := unshared_draw(*sides):
        where = where_of(draw.source)
        return crossed.overruled_by(Finding("ill-posed", "random", "own_draws", where=where))
    if crossed.cause == "kink":
        return crossed
    places = exact.first_divergence()
    # The test's own lines hold the reference more often than the fault.
    place = min(filter(None, places), key=lambda each: each.is_declared, default=None)
    facts: dict[str, Any] = {
        "gap": exact.share,
        "parting": {side.name: _place(at) for side, at in zip(sides, places, strict=True) if at},
    }
    if is_named := crossed.kind == "bug" and crossed.cause and crossed.firm:
        facts["looks_like"] = crossed
    ranges = crossed.where.ranges if crossed.kind == "bug" else None
    where = replace(where_of(place, ranges=ranges), op=None)
    cause = crossed.cause if is_named else "formula"
    is_firm = crossed.kind not in ("rounding", "undecided")
    return crossed.overruled_by(Finding("bug", cause, "other_mathematics", facts, is_firm, where))


def _place(source: Source) -> dict[str, Any]:
    return {"op": source.op, "file": source.file, "line": source.line}
