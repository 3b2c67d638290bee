"""One verdict for a whole model: its first culprit's, with the others and the layers beside it."""

import inspect
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from ...._core.tree import label
from ...._verdict import Finding, Verdict, Where
from ...judge import obstacle
from .calls import ROOT, ModuleCall
from .checks import EdgeCheck, with_note
from .merging import Merger
from .ops import ModuleCulprit
from .passes import Backward, Forward, ModelPair, is_weight

Note = dict[str, Any]


@dataclass
class Findings:
    forward: Forward
    backward: Backward
    merger: Merger
    culprits: list[ModuleCulprit]

    @property
    def checks(self) -> list[EdgeCheck]:
        return self.merger.checks + self.backward.checks


def conclude(models: ModelPair, found: Findings) -> Verdict:
    verdicts: dict[Any, Verdict] = {}
    for culprit in found.culprits:
        where = (verdict := _placed(models, culprit)).where or Where()
        is_backward = culprit.check.edge.role == "gradient"
        # One line is one fault however often it runs, and one backward however many results.
        place = (
            (culprit.check.owner.module,) if is_backward else (where.module, where.file, where.line)
        )
        verdicts.setdefault(place, verdict)
    verdict = next(iter(verdicts.values())) if verdicts else _without_culprit(models, found)
    notes = list(_notes(models, found, verdict))
    if verdict and any(note["finding"] != "judged_as_one" for note in notes):
        verdict = replace(verdict, confidence="likely")
    evidence = verdict.evidence | {
        "culprits": [_brief(each) for each in verdicts.values()],
        "layers": list(_layers(models, found)),
        "gradients_compared": found.backward.compared,
        "notes": [*notes, *verdict.evidence.get("notes", [])],
    }
    return replace(verdict, evidence=evidence)


def _placed(models: ModelPair, culprit: ModuleCulprit) -> Verdict:
    check, source = culprit.check, culprit.source
    edge, known = check.edge, check.verdict.where or Where()
    name = check.owner.module
    if source and source.module and _is_within(models, source.module, name):
        name = source.module
    file, line = (source.file, source.line) if source and source.file else _forward(models, name)
    where = Where(
        output=label(edge.path) if edge[:2] == (ROOT, "output") else None,
        ranges=known.ranges,
        module=name or None,
        op=source.op if source else known.op,
        file=file,
        line=line,
    )
    facts: dict[str, Any] = {"pass": "backward" if edge.role == "gradient" else "forward"}
    if check.owner.turn:
        facts["call"] = check.owner.turn + 1
    if edge.role == "input" and not check.is_placed:
        facts["argument_of"] = edge.module_call.module
    if edge.role == "gradient":
        facts["gradient_of"] = _variable(check)
    if culprit.reference and culprit.reference.file:
        own = culprit.reference
        facts["in_reference"] = {"op": own.op, "file": own.file, "line": own.line}
    verdict = replace(check.verdict, where=where, evidence=check.verdict.evidence | facts)
    return with_note(verdict, "reference_shares_it") if check.is_shared else verdict


def _is_within(models: ModelPair, inner: str, outer: str) -> bool:
    """Whether an op's module, which was not judged alone, is the better name for the place."""
    is_paired = any(module_call.module == inner for module_call in models.pairing.parents)
    is_known = inner.startswith(f"{outer}.") and inner in models.reference.names.modules
    return not is_paired and (is_known or not outer)


def _variable(check: EdgeCheck) -> str:
    if is_weight(check.edge):
        return str(check.edge.path[0])
    module, _, role, *path = check.edge.path
    return f"input {path[1]!r}" if role == "input" else f"the output of {module}"


def _forward(models: ModelPair, name: str) -> tuple[str | None, int | None]:
    module = models.actual.names.modules.get(name)
    function = models.actual.call.function if not name else module
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)  # type: ignore[arg-type]
    return (code.co_filename, code.co_firstlineno) if code else (None, None)


def _without_culprit(models: ModelPair, found: Findings) -> Verdict:
    contract = models.judge.contract
    if (error := found.forward.obstacle) is not None:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        return obstacle(cause).verdict(contract)
    for check in found.checks:
        if check.is_open:
            return _placed(models, ModuleCulprit(check))
    passed = [check for check in found.checks if check.verdict]
    resolution = max((c.verdict.resolution or 0 for c in passed), default=0) or None
    facts = {
        "modules": len({module_call.module for module_call in models.pairing.parents}) - 1,
        "gradients_compared": found.backward.compared,
        "drift": models.pairing.drift.get(ROOT),
    }
    return Finding("rounding", None, "no_culprit", facts, True).verdict(contract, None, resolution)


def _notes(models: ModelPair, found: Findings, verdict: Verdict) -> Iterator[Note]:
    pairing = models.pairing
    blamed = {culprit.check.owner for culprit in found.culprits}
    sides = [pairing.unpaired(side) for side in (pairing.actual, pairing.reference)]
    only = [[name for name, at in side.items() if verdict or at in blamed] for side in sides]
    if any(only):
        parts = [models.actual.call.function, *models.actual.names.modules.values()]
        is_compiled = any(hasattr(each, "_torchdynamo_orig_callable") for each in parts)
        facts = {"actual": only[0], "reference": only[1], "is_compiled": is_compiled}
        yield {"finding": "unpaired_modules", **facts}
    if found.merger.wholes:
        names = [
            module_call.module
            for module_call in pairing.parents
            if module_call in found.merger.wholes
        ]
        yield {"finding": "judged_as_one", "modules": names}
    for module_call, size in found.merger.nearly.items():
        yield {"finding": "nearly_cancels", "module": module_call.module, "error": size}
    if found.forward.obstacle and found.culprits:
        yield {"finding": "ended_early", "reason": str(found.forward.obstacle)}
    if not verdict:
        return
    if error := found.backward.obstacle:
        yield {"finding": "backward_left_out", "modules": [], "reason": str(error)}
    elif skipped := found.backward.skipped:
        names, reason = (
            [module_call.module for module_call in skipped],
            next(iter(skipped.values())),
        )
        yield {"finding": "backward_left_out", "modules": names, "reason": reason}
    if unsure := [check for check in found.checks if not check.verdict]:
        names = list(dict.fromkeys(check.owner.module for check in unsure))
        yield {"finding": "not_settled", "modules": names, "why": unsure[0].verdict.summary}


def _brief(verdict: Verdict) -> dict[str, Any]:
    kept = ("pass", "call", "argument_of", "gradient_of", "relative_error")
    return {
        "kind": verdict.kind,
        "cause": verdict.cause,
        "confidence": verdict.confidence,
        "where": asdict(verdict.where or Where()),
        "summary": verdict.summary,
        **{key: verdict.evidence[key] for key in kept if key in verdict.evidence},
    }


def _layers(models: ModelPair, found: Findings) -> Iterator[dict[str, Any]]:
    pairing = models.pairing
    own: dict[ModuleCall, list[EdgeCheck]] = {}
    for check in found.checks:
        own.setdefault(check.owner, []).append(check)
    guilty = {each.check.owner: each.check.verdict.kind for each in reversed(found.culprits)}
    for module_call in pairing.parents:
        checks = own.get(module_call, [])
        forward = [check for check in checks if check.edge.role != "gradient"]
        doubt = next((c.verdict.kind for c in checks if c.is_open), None)
        yield {
            "module": module_call.module,
            "call": module_call.turn + 1,
            "depth": len(pairing.lineage(module_call)) - 1,
            "kind": guilty.get(module_call) or doubt or "rounding",
            "own_error": max((check.error for check in forward), default=0.0),
            "total_error": pairing.drift.get(module_call),
            "resolution": max((c.verdict.resolution or 0 for c in forward), default=0) or None,
        }
