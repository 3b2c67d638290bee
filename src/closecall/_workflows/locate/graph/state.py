"""What a search has found. Only the first culprit's tensors are kept."""

import bisect
from dataclasses import dataclass, field
from typing import Any

from ...._core.finding import FAULTS, Finding, combine_culprits
from ...._program.ir import Source
from .runner import SubgraphCheck, SubgraphRunner


def _placed(check: SubgraphCheck) -> Finding:
    """At the op that it names, or else at the last one that computes."""
    nodes, finding = check.subgraph.nodes, check.finding
    computing = [node for node in nodes if node.computes] or nodes
    named = [node for node in computing if node.source.op == finding.where.op]
    finding = finding.at(**_place((named or computing)[-1].source))
    facts: dict[str, Any] = {"pass": "forward", "ops": [_place(node.source) for node in nodes]}
    if check.is_backward:
        facts |= {"pass": "backward", "gradient_of": finding.where.output}
    is_one_output = check.is_backward or len(check.subgraph.outputs) == 1
    return (finding.at(output=None) if is_one_output else finding).with_facts(**facts)


def _place(source: Source) -> dict[str, Any]:
    return {"op": source.op, "module": source.module, "file": source.file, "line": source.line}


@dataclass
class SearchState:
    # By when they run: the forward pass, and then the backward pass.
    culprits: list[tuple[tuple[bool, int], Finding]] = field(default_factory=list)
    first: SubgraphCheck | None = None
    doubts: list[Finding] = field(default_factory=list)  # subgraphs that neither pass nor fail
    # For each module, the error of its worst op. Each comes before those inside it.
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)
    judged: int = 0
    resolution: float | None = None
    frozen: set[str] = field(default_factory=set)
    needs_context: bool = False  # whether the culprits fail only inside the whole graph
    is_cut_short: bool = False

    def blame(self, check: SubgraphCheck) -> None:
        if not (finding := _placed(check)).is_fault:  # far off, but the diagnosis has an excuse
            self.doubts.append(finding)
            return
        order = check.is_backward, check.subgraph.nodes[-1].index * (-1 if check.is_backward else 1)
        bisect.insort(self.culprits, (order, finding), key=lambda each: each[0])
        self._add_to_layers(finding)
        if self.culprits[0][1] is finding:
            self.first = check

    def count(self, single: SubgraphCheck) -> None:
        self.judged += 1
        if single.fails:
            return
        self._add_to_layers(finding := _placed(single))
        if not finding.passes:
            self.doubts.append(finding)
        elif finding.resolution:
            self.resolution = max(self.resolution or 0, finding.resolution)

    def _add_to_layers(self, finding: Finding) -> None:
        names = finding.where.module.split(".") if finding.where.module else []
        for depth in range(len(names) + 1):
            module = ".".join(names[:depth])
            blank = {"module": module, "call": 1, "depth": depth, "kind": "rounding"}
            row = self.layers.setdefault(module, blank | {"own_error": 0.0, "total_error": None})
        error = finding.facts.get("relative_error") or 0.0
        row["own_error"] = max(row["own_error"], error)
        if row["kind"] not in FAULTS and not finding.passes:
            row["kind"] = finding.kind


def conclude(state: SearchState, whole_check: SubgraphCheck, runner: SubgraphRunner) -> Finding:
    graph = {
        "backend": runner.backend.name,
        "whole": {
            "fails": whole_check.fails,
            "relative_error": whole_check.worst and whole_check.worst.relative_error,
        },
        "judged": state.judged,
        "compiles": runner.compiles,
        "backward": runner.has_run_backward,
        "unchecked": sorted(runner.refused | state.frozen),
        "ill_posed": sum(each.kind == "ill-posed" for each in state.doubts),
        "needs_context": state.needs_context,
        "cut_short": state.is_cut_short,
    }
    culprits = [finding for _, finding in state.culprits]
    finding = combine_culprits(
        culprits, lambda: _without_culprit(state, whole_check, runner, graph)
    )
    return finding.with_facts(graph=graph, layers=list(state.layers.values()))


def _without_culprit(
    state: SearchState, whole_check: SubgraphCheck, runner: SubgraphRunner, graph: dict[str, Any]
) -> Finding:
    whole = whole_check.finding
    # A deep 16-bit model is often too ill-conditioned as a whole, while each op can be judged.
    is_only_coarse = whole.cause == "ill-conditioned" and state.judged and not runner.refused
    is_only_slight = whole.is_fault and not whole_check.fails
    if not (whole.passes or is_only_coarse or is_only_slight):
        graph["is_uncut"] = whole.is_fault
        return whole
    if undecided := [each for each in state.doubts if each.kind == "undecided"]:
        return undecided[0]
    is_complete = not (graph["unchecked"] or state.doubts)
    resolutions = state.resolution, None if is_complete else whole.resolution
    return Finding(
        "rounding",
        None,
        "graph_within_rounding",
        {"whole_kind": whole.kind},
        firm=whole.passes and is_complete,
        contract=whole.contract,
        resolution=max(filter(None, resolutions), default=None),
        tolerance=whole_check.with_tolerance().tolerance if whole.passes else None,
    )
