"""Judge one tensor of the model under test against the ops that should have given it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...._analysis.measure.measurement import Measurement
from ...._analysis.pipeline import Trial
from ...._precision import Precision, PrecisionSpec
from ...._program.capture.recorder import Recorder
from ...._program.capture.trace import Trace
from ...._program.ir import Program, Value
from ...._verdict import Finding, Verdict
from ...judge import obstacle
from ..disk_store import same_bits
from .calls import Edge, ModuleCall

FAULTS = ("bug", "precision-loss")
# Two draws of one loss differ in size by less than this.
_SAME_LOSS = 2.0


@dataclass(frozen=True)
class EdgeCheck:
    edge: Edge
    owner: ModuleCall
    verdict: Verdict
    is_shared: bool = False  # the reference's own run gives the very same bits
    can_jump: bool = False  # a tie may be settled either way on the way to it
    is_placed: bool = False  # a look at its ops would add nothing

    @property
    def error(self) -> float:
        return self.verdict.evidence.get("relative_error") or 0.0

    @property
    def is_fault(self) -> bool:
        """What PyTorch's own kernels do on both sides is blamed only beyond doubt."""
        is_sure = not self.is_shared or self.verdict.confidence == "firm"
        return self.verdict.kind in FAULTS and is_sure and not self.is_faint

    @property
    def is_open(self) -> bool:
        """Whether it stands in the way of a pass."""
        return not (self.verdict or self.is_shared or self.is_faint)

    @property
    def is_faint(self) -> bool:
        """A gradient that is right in the norm, or no worse than the reference's own.

        Backward formulas differ freely, and many elements cancel to exactly zero in only one.
        PyTorch's 16-bit CPU kernels keep some sums in 16 bits, which is no fault of a port's.
        """
        evidence = self.verdict.evidence
        is_slight = evidence.get("finding") in ("other_algebra", "marginal")
        if self.verdict.kind == "precision-loss":
            is_slight |= self.error < _SAME_LOSS * evidence.get("reference_error", 0)
        return self.edge.role == "gradient" and (is_slight or self.verdict.kind == "ill-posed")


class _Shared(Trial):
    """The reference's own bits are measured like any others, but hold no fault of a port's."""

    def _hidden_fault(self, measurement: Measurement) -> None:
        """The search for one doubles the cost of a 16-bit model."""


@dataclass(frozen=True)
class EdgeJudge:
    precision: PrecisionSpec
    observed: Precision
    seed: int

    @property
    def contract(self) -> str:
        return str(self.precision.settle(self.observed))

    def verdict(
        self, value: Value, own: Tensor, actual: Tensor, recorder: Recorder | None = None
    ) -> tuple[Verdict, bool]:
        """`own` is what the ops behind `value` gave. Also says whether a tie can tip them."""
        program = Program([value])
        decisions, reads_floats = _context(program, recorder)
        is_shared = recorder is not None and own.device.type == "cpu" and same_bits(own, actual)
        trace = Trace(
            program, [()], [own.detach().cpu()], self.observed, decisions, reads_floats, inputs=[]
        )
        trial = (_Shared if is_shared else Trial)(trace, self.precision, self.seed)
        try:
            with torch.random.fork_rng(devices=[]):
                verdict = trial.verdict({(): actual})
        except Exception as error:  # noqa: BLE001 - the other modules can still be judged
            return obstacle(error).verdict(self.contract), False
        if verdict.kind == "bug" and program.has("random") and _differs_all_over(verdict):
            verdict = self.overruled(verdict, Finding("ill-posed", "random", "other_draws"))
        if verdict.kind in FAULTS and trial.measurement:
            (theirs,) = trial.measurement.reference_stats
            if theirs.limit_ratio > 1:
                lossy = {"reference_error": theirs.relative_error}
                verdict = replace(verdict, evidence=verdict.evidence | lossy)
        return verdict, bool(trial.measurement and trial.measurement.can_jump)

    def overruled(self, verdict: Verdict, finding: Finding) -> Verdict:
        kept = ("relative_error", "rms_z", "worst", "mismatched", "total")
        figures = {key: verdict.evidence[key] for key in kept if key in verdict.evidence}
        return finding.verdict(self.contract, figures, verdict.resolution)


def _differs_all_over(verdict: Verdict) -> bool:
    """Another dropout mask has no pattern; a wrong factor or block under the same mask has."""
    return verdict.confidence != "firm" or verdict.cause in (None, "zeros")


def _context(program: Program, recorder: Recorder | None) -> tuple[list[Any], bool]:
    if recorder is None:
        return [], False
    leaves = set(program.leaves)
    decisions = [d for d in recorder.decisions if not leaves.isdisjoint(Program([d[0]]).leaves)]
    return decisions, any(value.node for value, _ in recorder.read_as_numbers)


def with_note(verdict: Verdict, message_id: str, **facts: Any) -> Verdict:
    notes = [{"finding": message_id, **facts}, *verdict.evidence.get("notes", [])]
    return replace(verdict, evidence=verdict.evidence | {"notes": notes})
