"""What a search has found. Only the first culprit's tensors are kept."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...._program.ir import Source
from ...._verdict import Finding, Verdict, Where
from .assessing import FAULTS, Hearing
from .runner import SubgraphRunner


@dataclass(frozen=True)
class GraphCulprit:
    verdict: Verdict
    where: Where
    ops: list[Source]
    is_backward: bool
    order: tuple[bool, int]  # as they run: the forward pass, and then the backward pass

    @classmethod
    def of(cls, hearing: Hearing) -> "GraphCulprit":
        steps, inner = hearing.part.steps, hearing.verdict.where or Where()
        computing = [step for step in steps if step.computes] or steps
        named = [step for step in computing if step.source.op == inner.op]
        source = (named or computing)[-1].source
        where = replace(
            inner, module=source.module, op=source.op, file=source.file, line=source.line
        )
        if hearing.is_backward or len(hearing.part.outputs) == 1:
            where = replace(where, output=None)
        order = hearing.is_backward, steps[-1].index * (-1 if hearing.is_backward else 1)
        return cls(hearing.verdict, where, [s.source for s in steps], hearing.is_backward, order)


@dataclass
class SearchState:
    culprits: list[GraphCulprit] = field(default_factory=list)
    first: Hearing | None = None
    doubts: list[GraphCulprit] = field(default_factory=list)  # parts that neither pass nor fail
    # For each module, the error of its worst op. Each comes before those inside it.
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)
    judged: int = 0
    resolution: float | None = None
    frozen: set[str] = field(default_factory=set)
    needs_context: bool = False  # whether the culprits fail only inside the whole graph
    is_cut_short: bool = False

    def blame(self, hearing: Hearing) -> None:
        culprit = GraphCulprit.of(hearing)
        if culprit.verdict.kind not in FAULTS:  # far off, but the diagnosis has an excuse for it
            self.doubts.append(culprit)
            return
        self.culprits.append(culprit)
        self.culprits.sort(key=lambda each: each.order)
        self._measure(culprit)
        if self.culprits[0] is culprit:
            self.first = hearing

    def count(self, single: Hearing) -> None:
        self.judged += 1
        if single.fails:
            return
        self._measure(entry := GraphCulprit.of(single))
        if not single.verdict:
            self.doubts.append(entry)
        elif single.verdict.resolution:
            self.resolution = max(self.resolution or 0, single.verdict.resolution)

    def _measure(self, entry: GraphCulprit) -> None:
        names = entry.where.module.split(".") if entry.where.module else []
        for depth in range(len(names) + 1):
            module = ".".join(names[:depth])
            blank = {"module": module, "call": 1, "depth": depth, "kind": "rounding"}
            row = self.layers.setdefault(module, blank | {"own_error": 0.0, "total_error": None})
        error = entry.verdict.evidence.get("relative_error") or 0.0
        row["own_error"] = max(row["own_error"], error)
        if row["kind"] not in FAULTS and not entry.verdict:
            row["kind"] = entry.verdict.kind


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
