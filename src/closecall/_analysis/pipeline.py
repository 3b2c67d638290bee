"""From a tape and one result to a verdict."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .._arrays.compare import location, shapes
from .._core.formats import FLOAT64, coarsest, format_of
from .._core.tree import Path, StructureMismatch, align, label
from .._precision import Precision, Request
from .._program.capture.isolation import Call
from .._program.capture.trace import Tape
from .._program.lower import lower
from .._program.settings import replaying
from .._verdict import Finding, Verdict, Where
from . import validity
from .caveats import caveats
from .diagnose import subthreshold
from .diagnose.causes import diagnose
from .diagnose.indices import wrong_choice
from .error_model.rules import is_primitive
from .measure.measurement import Examination
from .measure.outputs import comparable, with_output_dtypes
from .measure.sampling import Terms

# A pass this blunt and this far off would have passed zeros or garbage too.
_BLUNT_RESOLUTION, _LARGE_ERROR = 1.0, 0.05
# In a wide format, an error that has taken 8 bits is large too.
_LARGE_EPS = 256
# Values that the tape holds as given were themselves rounded, by some tens of eps at most.
_UNSEEN_EPS = 64
# One quick lane may understate sigma, so the reference is called lossy only well beyond it.
_LOSSY_EXCESS = 2.0
# A fault that is unrelated to a replay does not foretell a quarter of its variance.
_FIRM_CORRELATION = 0.5
# A switch that was on only while the reference ran (bfloat16 products, at worst) gives this much.
_SWITCHED_ERROR = 0.005


@dataclass
class Trial:
    tape: Tape
    request: Request
    seed: int
    # None for a program cut from a test, which cannot be run again and has been checked.
    reference: Call | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    examination: Examination | None = None
    # Under a contract that the result fits, if there is one that it may keep.
    fit: Examination | None = None

    @property
    def contract(self) -> Precision:
        return self.request.settle(self.tape.observed)

    def verdict(self, result: dict[Path, Tensor]) -> Verdict:
        paired = self._pair(result)
        if isinstance(paired, Finding):
            return self._unless_ill_posed(paired).verdict(str(self.contract))
        examination = self.examination = self.examination or self.examine(paired)
        self.evidence = {
            "notes": [],
            "lanes": examination.lanes,
            "fallback_ops": validity.fallback_ops(examination.program),
        }
        if self.reference and (finding := self._check_reference(examination)):
            return finding.verdict(str(self.contract), self.evidence)
        if examination.passes:
            finding = self._hidden_fault(examination) or self._passed(examination)
            self.fit = examination if finding.kind == "rounding" else None
        else:
            finding = self._failed(examination)
            if finding.topic == "narrow_operands":
                finding, self.fit = self._with_operands_allowed(finding, paired)
        return finding.verdict(str(self.contract), self.evidence, examination.resolution)

    def measure(self, result: dict[Path, Tensor]) -> Examination | None:
        """The first step of `verdict`, without the diagnosis. None if the shapes differ."""
        if not isinstance(paired := self._pair(result), Finding):
            self.examination = self.examine(paired)
        return self.examination

    def _pair(self, result: dict[Path, Tensor]) -> list[Tensor] | Finding:
        try:
            tensors = align(result, self.tape.paths)
        except StructureMismatch as mismatch:
            return shapes.wrong_structure(str(mismatch))
        paired = []
        for index, (tensor, due) in enumerate(zip(tensors, self.tape.program.outputs, strict=True)):
            if tuple(tensor.shape) != due.shape:
                return self._at(index, shapes.wrong_shape(tensor.shape, due.shape))
            if (same_kind := comparable(tensor, due)) is None:
                return self._at(index, Finding("bug", None, "not_real", firm=True))
            paired.append(same_kind)
        return paired

    def examine(self, actual: list[Tensor], contract: Precision | None = None) -> Examination:
        contract = contract or self.contract
        with replaying():
            program = lower(with_output_dtypes(self.tape.program, actual), is_primitive)
            formats = [format_of(value.dtype) for value in program.outputs]
            terms = Terms.of(program, contract, formats, self.seed)
            return Examination.of(program, actual, self.tape.outputs, terms)

    def _check_reference(self, examination: Examination) -> Finding | None:
        """Its own run may be lossy. A tape that does not show how is not to be trusted."""
        for index, own in enumerate(examination.own_tallies):
            if own.excess <= _LOSSY_EXCESS or own.rms_z <= 1:
                continue
            is_far = own.relative_error > _SWITCHED_ERROR
            if is_far and not validity.is_faithful(self.tape, examination.program, index):
                return self._at(index, Finding("undecided", None, "unfaithful_tape"))
            dtype = str(self.tape.outputs[index].dtype).removeprefix("torch.")
            self._note("lossy_reference", dtype=dtype, error=own.relative_error)
            self.evidence["reference_error"] = own.relative_error
            break
        return None

    def _hidden_fault(self, examination: Examination) -> Finding | None:
        with replaying():
            found = subthreshold.fault(examination)
        return self._at(*found) if found and not self.tape.program.has("opaque") else None

    def _passed(self, examination: Examination) -> Finding:
        tallies = examination.tallies
        worst = max(tallies, key=lambda tally: tally.rms_z)
        self.evidence |= {"relative_error": worst.relative_error, "rms_z": worst.rms_z}
        if self.tape.program.has("opaque"):
            return Finding("undecided", None, "opaque_reference")
        large = min(_LARGE_ERROR, _LARGE_EPS * _coarsest_eps(examination))
        for index, tally in enumerate(tallies):
            if tally.excused:
                facts = {"amount": tally.excused}
                return self._at(index, Finding("ill-posed", "non-finite", "edge_of_domain", facts))
            is_blunt = (tally.resolution or 0) > _BLUNT_RESOLUTION
            if is_blunt and tally.relative_error > large:
                self.evidence["relative_error"] = tally.relative_error
                finding = Finding("ill-posed", "ill-conditioned", "ill_conditioned", firm=True)
                return self._at(index, finding)
        return Finding("rounding", None, "within_rounding", firm=self._is_sure(examination))

    def _is_sure(self, examination: Examination) -> bool:
        if self.request.auto and (self.contract.matmul_operands or self.contract.conv_operands):
            exact_operands = replace(self.contract, matmul_operands=None, conv_operands=None)
            if not self.examine(examination.actual, exact_operands).passes:
                self._note("needs_narrow_operands", contract=str(self.contract))
        found = list(caveats(examination, self.tape))
        self.evidence["notes"] += found
        return not found and (examination.resolution or 0) <= _BLUNT_RESOLUTION

    def _failed(self, examination: Examination) -> Finding:
        index = examination.worst_output
        with replaying():
            difference = examination.difference(index)
            if validity.differs_by_phases(examination.program, difference):
                return self._at(index, Finding("ill-posed", "free-sign", "free_phase", firm=True))
            output, actual = examination.program.outputs[index], examination.actual[index]
            finding = wrong_choice(output, actual, examination.terms)
            finding = finding or diagnose(examination, index, difference)
        tally = examination.tallies[index]
        if finding.topic == "step_overflows" and examination.own_tallies[index].excess <= 1:
            cause, topic = finding.facts["format"], "kernel_overflows"
            finding = replace(finding, kind="precision-loss", cause=cause, topic=topic)
        if finding.topic in ("unexplained", "marginal", "other_algebra"):
            finding = validity.shared_loss(self.tape.outputs[index], difference) or finding
        self.evidence |= location.figures(difference) | {"rms_z": tally.rms_z}
        if self.tape.program.has("opaque") or self.tape.reads_floats:
            is_small = tally.relative_error < _UNSEEN_EPS * _coarsest_eps(examination)
            if is_small and not (finding.firm and finding.where.ranges):
                topic = (
                    "reads_floats" if not self.tape.program.has("opaque") else "opaque_reference"
                )
                finding = Finding("undecided", None, topic)
        if self.evidence["fallback_ops"]:
            self._note("fallback_used", ops=self.evidence["fallback_ops"])
        return self._at(index, self._unless_ill_posed(finding))

    def _unless_ill_posed(self, finding: Finding) -> Finding:
        is_settled = "explained" in finding.facts or finding.cause in ("zeros", "non-finite")
        if finding.kind != "bug" or is_settled:
            return finding
        reach = validity.reach_of_close_decisions(self.tape, self.contract, self.seed)
        if reach > (self.evidence.get("relative_error") or 0):
            return Finding("ill-posed", "kink", "close_decision")
        if finding.cause in ("scale", "sign") or self.reference is None:
            return finding
        wrong = self.evidence.get("mismatched", 0)
        return validity.unrepeatable(self.reference, self.tape, finding, wrong) or finding

    def _with_operands_allowed(
        self, finding: Finding, actual: list[Tensor]
    ) -> tuple[Finding, Examination | None]:
        """Narrow operands are often a choice, which needs a tolerance; and they can hide a bug."""
        fields = {"matmul": "matmul_operands", "convolution": "conv_operands"}
        changes: dict[str, Any] = {fields[k]: finding.cause for k in finding.facts["products"]}
        examination = self.examine(actual, replace(self.contract, **changes))
        if examination.passes:
            is_confirmed = finding.facts.get("correlation", 0) > _FIRM_CORRELATION
            return replace(finding, firm=finding.firm or is_confirmed), examination
        evidence = copy.deepcopy(self.evidence)
        if (second := self._failed(examination)).kind == "bug":
            self._note("operands_too", format=finding.cause)
            return second, None
        self.evidence = evidence
        self._note("more_than_operands", format=finding.cause)
        return finding, None

    def _note(self, topic: str, **facts: Any) -> None:
        if (note := {"finding": topic, **facts}) not in self.evidence["notes"]:
            self.evidence["notes"].append(note)

    def _at(self, index: int, finding: Finding) -> Finding:
        where: Where = replace(finding.where, output=label(self.tape.paths[index]))
        return replace(finding, where=where)


def _coarsest_eps(examination: Examination) -> float:
    given = (format_of(value.dtype) for value in examination.program.leaves)
    return coarsest(FLOAT64, *given, *examination.terms.formats).eps
