"""One verdict from the whole graph's and the parts'."""

from dataclasses import asdict, replace
from typing import Any

from ...._verdict import Finding, Verdict, Where
from .assessing import FAULTS, Hearing
from .runner import Court
from .state import Culprit, Ledger


def conclude(ledger: Ledger, entire: Hearing, court: Court) -> Verdict:
    graph = {
        "backend": court.backend.name,
        "whole": {"fails": entire.fails, "relative_error": entire.relative_error},
        "judged": ledger.judged,
        "compiles": court.compiles,
        "backward": court.has_run_backward,
        "unchecked": sorted(court.refused | ledger.frozen),
        "ill_posed": sum(each.verdict.kind == "ill-posed" for each in ledger.doubts),
        "needs_context": ledger.needs_context,
        "cut_short": ledger.is_cut_short,
    }
    evidence = {
        "graph": graph,
        "culprits": list(map(_entry, ledger.culprits)),
        "layers": list(ledger.layers.values()),
    }
    if ledger.culprits:
        return _about(ledger.culprits[0], evidence)
    whole = entire.verdict
    # A deep 16-bit model is often too ill-conditioned as a whole, while each op can be judged.
    is_only_blunt = whole.cause == "ill-conditioned" and ledger.judged and not court.refused
    is_only_faint = whole.kind in FAULTS and not entire.fails
    if not (whole or is_only_blunt or is_only_faint):
        graph["is_uncut"] = whole.kind in FAULTS
        return replace(whole, evidence=whole.evidence | evidence)
    if undecided := [each for each in ledger.doubts if each.verdict.kind == "undecided"]:
        return _about(undecided[0], evidence)
    is_complete = not (graph["unchecked"] or ledger.doubts)
    finding = Finding(
        "rounding",
        None,
        "graph_within_rounding",
        {"whole_kind": whole.kind},
        firm=bool(whole) and is_complete,
    )
    resolutions = ledger.resolution, None if is_complete else whole.resolution
    resolution = max(filter(None, resolutions), default=None)
    return finding.verdict(whole.precision or "", evidence, resolution, entire.tolerance())


def _about(part: Culprit, evidence: dict[str, Any]) -> Verdict:
    evidence = (
        part.verdict.evidence | evidence | {key: _entry(part)[key] for key in ("pass", "ops")}
    )
    if part.is_backward:
        evidence["gradient_of"] = (part.verdict.where or Where()).output
    return replace(part.verdict, where=part.where, evidence=evidence)


def _entry(part: Culprit) -> dict[str, Any]:
    verdict = part.verdict
    return {
        "kind": verdict.kind,
        "cause": verdict.cause,
        "confidence": verdict.confidence,
        "where": asdict(part.where),
        "pass": "backward" if part.is_backward else "forward",
        "relative_error": verdict.evidence.get("relative_error"),
        "summary": verdict.summary,
        "ops": [
            {"op": each.op, "module": each.module, "file": each.file, "line": each.line}
            for each in part.ops
        ],
    }
