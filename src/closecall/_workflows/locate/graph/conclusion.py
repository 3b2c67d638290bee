"""One verdict from the whole graph's and the parts'."""

from dataclasses import asdict, replace
from typing import Any

from ...._verdict import Finding, Verdict, Where
from .assessing import FAULTS, Hearing
from .runner import SubgraphRunner
from .state import GraphCulprit, SearchState


def conclude(state: SearchState, entire: Hearing, runner: SubgraphRunner) -> Verdict:
    graph = {
        "backend": runner.backend.name,
        "whole": {"fails": entire.fails, "relative_error": entire.relative_error},
        "judged": state.judged,
        "compiles": runner.compiles,
        "backward": runner.has_run_backward,
        "unchecked": sorted(runner.refused | state.frozen),
        "ill_posed": sum(each.verdict.kind == "ill-posed" for each in state.doubts),
        "needs_context": state.needs_context,
        "cut_short": state.is_cut_short,
    }
    evidence = {
        "graph": graph,
        "culprits": list(map(_entry, state.culprits)),
        "layers": list(state.layers.values()),
    }
    if state.culprits:
        return _about(state.culprits[0], evidence)
    whole = entire.verdict
    # A deep 16-bit model is often too ill-conditioned as a whole, while each op can be judged.
    is_only_blunt = whole.cause == "ill-conditioned" and state.judged and not runner.refused
    is_only_faint = whole.kind in FAULTS and not entire.fails
    if not (whole or is_only_blunt or is_only_faint):
        graph["is_uncut"] = whole.kind in FAULTS
        return replace(whole, evidence=whole.evidence | evidence)
    if undecided := [each for each in state.doubts if each.verdict.kind == "undecided"]:
        return _about(undecided[0], evidence)
    is_complete = not (graph["unchecked"] or state.doubts)
    finding = Finding(
        "rounding",
        None,
        "graph_within_rounding",
        {"whole_kind": whole.kind},
        firm=bool(whole) and is_complete,
    )
    resolutions = state.resolution, None if is_complete else whole.resolution
    resolution = max(filter(None, resolutions), default=None)
    return finding.verdict(whole.precision or "", evidence, resolution, entire.tolerance())


def _about(part: GraphCulprit, evidence: dict[str, Any]) -> Verdict:
    evidence = (
        part.verdict.evidence | evidence | {key: _entry(part)[key] for key in ("pass", "ops")}
    )
    if part.is_backward:
        evidence["gradient_of"] = (part.verdict.where or Where()).output
    return replace(part.verdict, where=part.where, evidence=evidence)


def _entry(part: GraphCulprit) -> dict[str, Any]:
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
