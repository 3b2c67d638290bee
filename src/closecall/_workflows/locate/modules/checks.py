"""Judge one tensor of the model under test against the ops that should have given it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...._analysis.divergence import Span, settings
from ...._analysis.equivalence import Equivalence
from ...._analysis.measure.measurement import Measurement
from ...._analysis.pipeline import Assessment, Policy
from ...._analysis.problem import Problem
from ...._core.finding import Finding
from ...._core.formats import FLOAT64, coarsest, format_of
from ...._core.thresholds import is_clearly_larger
from ...._precision import Precision, PrecisionSpec
from ...._program.capture.recorder import Recorder
from ...._program.capture.trace import Trace
from ...._program.ir import Node, Program, Value, is_arithmetic
from ...._program.tensors import distance, same_bits
from .calls import Edge, ModuleCall
from .weights import contents

_FIGURES = ("relative_error", "rms_z", "worst", "mismatched", "total")
# Calibrated: two ways to settle a tie differ in a few elements, and two formulas in most.
_FEW = 1 / 4


@dataclass(frozen=True)
class EdgeCheck:
    edge: Edge
    owner: ModuleCall
    finding: Finding
    is_shared: bool = False  # the reference's own run gives the very same bits
    can_jump: bool = False  # a tie may be settled either way on the way to it
    is_placed: bool = False  # a look at its ops would add nothing

    @property
    def error(self) -> float:
        return self.finding.facts.get("relative_error") or 0.0

    @property
    def is_fault(self) -> bool:
        """What PyTorch's own kernels do on both sides is blamed only beyond doubt."""
        is_sure = not self.is_shared or self.finding.firm
        return self.finding.is_fault and is_sure and not self.is_slight

    @property
    def is_open(self) -> bool:
        """Whether it stands in the way of a pass."""
        return not (self.finding.passes or self.is_shared or self.is_slight)

    @property
    def is_slight(self) -> bool:
        """A gradient that is right in the norm, or no worse than the reference's own.

        Backward formulas differ freely, and many elements cancel to exactly zero in only one.
        PyTorch's 16-bit CPU kernels keep some sums in 16 bits, which is no fault of a port's.
        """
        finding = self.finding
        is_slight = finding.message_id in ("other_algebra", "marginal")
        if finding.kind == "precision-loss" and (theirs := finding.facts.get("reference_error")):
            is_slight |= not is_clearly_larger(self.error, theirs)
        return self.edge.role == "gradient" and (is_slight or finding.kind == "ill-posed")


@dataclass(frozen=True)
class EdgeJudge:
    precision: PrecisionSpec
    observed: Precision
    seed: int

    @property
    def contract(self) -> Precision:
        return self.precision.settle(self.observed)

    def assess(
        self, value: Value, own: Tensor, actual: Tensor, recorder: Recorder | None = None
    ) -> tuple[Finding, bool]:
        """`own` is what the ops behind `value` gave. Also says whether a tie can tip them."""
        program, outputs = Program([value]), [own.detach().cpu()]
        trace = Trace(
            program, [()], outputs, self.observed, *_context(program, recorder), self.seed
        )
        # The reference's own bits hold no fault of a port's, and a search would double the cost.
        is_shared = recorder is not None and own.device.type == "cpu" and same_bits(own, actual)
        policy = Policy(search_subthreshold=not is_shared, rules=(_other_draws, _reference_error))
        with torch.random.fork_rng(devices=[]):
            assessment = Assessment(Problem(trace, {(): actual}, self.precision), policy)
            finding, measurement = assessment.finding, assessment.measurement
        return finding, bool(measurement and measurement.can_jump)


def with_figures_of(measured: Finding, finding: Finding) -> Finding:
    """Without its other facts and notes, which spoke of another cause."""
    figures = {key: fact for key, fact in measured.facts.items() if key in _FIGURES}
    return replace(measured, facts=figures, notes=()).overruled_by(finding)


def _other_draws(measurement: Measurement, finding: Finding) -> Finding:
    """Another dropout mask has no pattern; a wrong factor or block under the same mask has."""
    differs_all_over = not finding.firm or finding.cause in (None, "zeros")
    if finding.kind == "bug" and differs_all_over and measurement.program.has("random"):
        return with_figures_of(finding, Finding("ill-posed", "random", "other_draws"))
    return finding


def _reference_error(measurement: Measurement, finding: Finding) -> Finding:
    (theirs,) = measurement.reference_stats
    is_lossy = finding.is_fault and theirs.limit_ratio > 1
    return finding.with_facts(reference_error=theirs.relative_error) if is_lossy else finding


def _context(program: Program, recorder: Recorder | None) -> tuple[list[Any], bool]:
    if recorder is None:
        return [], False
    leaves = set(program.leaves)
    decisions = [d for d in recorder.decisions if not leaves.isdisjoint(Program([d[0]]).leaves)]
    return decisions, any(value.node for value, _ in recorder.read_as_numbers)


@dataclass(frozen=True)
class Divergence:
    gap: float  # between the exact results, as a share of their norm
    actual: Span
    reference: Span
    is_formula: bool  # or else it may come of how a table or a constant was rounded


def compare_formulas(
    programs: tuple[Program, Program],
    results: tuple[Tensor, Tensor],
    check: EdgeCheck | None = None,
    reads_floats: bool = False,
) -> Divergence | None:
    """`check` is that of the results. `reads_floats`: whether any became a Python number."""
    if any(each.has("opaque") or each.has("random") for each in programs):
        return None
    working = coarsest(FLOAT64, *(format_of(v.dtype) for p in programs for v in _given(p)))
    exact = Equivalence.of(programs, results, working)
    if exact.is_negligible or exact.gap <= exact.replay_error:
        return None
    is_fault = check is not None and check.is_fault
    if check and check.can_jump and not is_fault and _share_apart(exact) < _FEW:
        return None

    def differ(each: Equivalence | None) -> bool:
        return each is not None and each.differ(_unshared(each.programs), working, reads_floats)

    is_formula = differ(exact) or differ(exact.with_tables_alike())
    if is_formula or (is_fault and not is_clearly_larger(distance(*results), exact.gap)):
        actual, reference = exact.spans()
        return Divergence(exact.share, actual, reference, is_formula)
    return None


def other_settings(actual: Program, reference: Program) -> list[tuple[Node, Node]]:
    """If both run the same ops, the pairs of those that differ in a constant or a flag."""
    sides = [list(filter(is_arithmetic, each.nodes)) for each in (actual, reference)]
    first, second = ([(n.op, [v.shape for v in n.inputs]) for n in side] for side in sides)
    if first != second:
        return []
    return [(a, b) for a, b in zip(*sides, strict=True) if settings(a) != settings(b)]


def _given(program: Program) -> list[Value]:
    return [*program.outputs, *(leaf for leaf in program.leaves if leaf.role == "input")]


def _share_apart(exact: Equivalence) -> float:
    first, second = (each * 1.0 for each in exact.results)
    apart = int(((first - second).abs() > exact.replay_error).sum())
    return apart / max(int(second.count_nonzero()), 1)


def _unshared(programs: tuple[Program, Program]) -> list[list[Value]]:
    """Tables and folded weights, which each side has rounded in its own way."""
    sides = [{v: v.data for v in each.leaves if v.data is not None} for each in programs]
    found = [
        [leaf for leaf, data in own.items() if not any(same_bits(data, t) for t in other.values())]
        for own, other in zip(sides, sides[::-1], strict=True)
    ]
    first, second = (
        contents(side[leaf] for leaf in leaves if leaf.role == "input" and leaf.is_float)
        for side, leaves in zip(sides, found, strict=True)
    )
    if first != second:
        return found
    # Weights that were only fused or reordered have lost nothing.
    return [[leaf for leaf in leaves if leaf.role != "input"] for leaves in found]
