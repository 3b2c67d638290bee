"""From a trace and one result to a verdict."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .._arrays.compare import location, shapes
from .._core.formats import FLOAT64, coarsest, format_of
from .._core.tree import Path, StructureMismatch, align, label
from .._precision import Precision, PrecisionSpec
from .._program.capture.isolation import Call
from .._program.capture.trace import Trace
from .._program.lower import lower
from .._program.settings import replaying
from .._verdict import Finding, Verdict, Where
from . import validity
from .caveats import caveats
from .diagnose import subthreshold
from .diagnose.causes import diagnose
from .diagnose.signatures import wrong_choice
from .error_model.rules import is_primitive
from .measure.measurement import Measurement
from .measure.outputs import comparable, with_output_dtypes
from .measure.sampling import AnalysisConfig

# A pass this blunt and this far off would have passed zeros or garbage too.
_BLUNT_RESOLUTION, _LARGE_ERROR = 1.0, 0.05
# In a wide format, an error that has taken 8 bits is large too.
_LARGE_EPS = 256
# Values that the trace holds as given were themselves rounded, by some tens of eps at most.
_UNSEEN_EPS = 64
# One quick sample may understate sigma, so the reference is called lossy only well beyond it.
_LOSSY_EXCESS = 2.0
# A fault that is unrelated to a replay does not foretell a quarter of its variance.
_FIRM_CORRELATION = 0.5
# A switch that was on only while the reference ran (bfloat16 products, at worst) gives this much.
_SWITCHED_ERROR = 0.005


@dataclass
class Trial:
    trace: Trace
    precision: PrecisionSpec
    seed: int
    # None for a program cut from a test, which cannot be run again and has been checked.
    reference: Call | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    measurement: Measurement | None = None
    # Under a contract that the result fits, if there is one that it may keep.
    fit: Measurement | None = None

    @property
    def contract(self) -> Precision:
        return self.precision.settle(self.trace.observed)

    def verdict(self, result: dict[Path, Tensor]) -> Verdict:
        paired = self._pair(result)
        if isinstance(paired, Finding):
            return self._unless_ill_posed(paired).verdict(str(self.contract))
        measurement = self.measurement = self.measurement or self.examine(paired)
        self.evidence = {
            "notes": [],
            "lanes": measurement.samples,
            "fallback_ops": validity.fallback_ops(measurement.program),
        }
        if self.reference and (finding := self._check_reference(measurement)):
            return finding.verdict(str(self.contract), self.evidence)
        if measurement.passes:
            finding = self._hidden_fault(measurement) or self._passed(measurement)
            self.fit = measurement if finding.kind == "rounding" else None
        else:
            finding = self._failed(measurement)
            if finding.message_id == "narrow_operands":
                finding, self.fit = self._with_operands_allowed(finding, paired)
        return finding.verdict(str(self.contract), self.evidence, measurement.resolution)

    def measure(self, result: dict[Path, Tensor]) -> Measurement | None:
        """The first step of `verdict`, without the diagnosis. None if the shapes differ."""
        if not isinstance(paired := self._pair(result), Finding):
            self.measurement = self.examine(paired)
        return self.measurement

    def _pair(self, result: dict[Path, Tensor]) -> list[Tensor] | Finding:
        try:
            tensors = align(result, self.trace.paths)
        except StructureMismatch as mismatch:
            return shapes.wrong_structure(str(mismatch))
        paired = []
        for index, (tensor, due) in enumerate(
            zip(tensors, self.trace.program.outputs, strict=True)
        ):
            if tuple(tensor.shape) != due.shape:
                return self._at(index, shapes.wrong_shape(tensor.shape, due.shape))
            if (same_kind := comparable(tensor, due)) is None:
                return self._at(index, Finding("bug", None, "not_real", firm=True))
            paired.append(same_kind)
        return paired

    def examine(self, actual: list[Tensor], contract: Precision | None = None) -> Measurement:
        contract = contract or self.contract
        with replaying():
            program = lower(with_output_dtypes(self.trace.program, actual), is_primitive)
            formats = [format_of(value.dtype) for value in program.outputs]
            config = AnalysisConfig.of(program, contract, formats, self.seed)
            return Measurement.of(program, actual, self.trace.outputs, config)

    def _check_reference(self, measurement: Measurement) -> Finding | None:
        """Its own run may be lossy. A trace that does not show how is not to be trusted."""
        for index, own in enumerate(measurement.reference_stats):
            if own.limit_ratio <= _LOSSY_EXCESS or own.rms_z <= 1:
                continue
            is_far = own.relative_error > _SWITCHED_ERROR
            if is_far and not validity.is_faithful(self.trace, measurement.program, index):
                return self._at(index, Finding("undecided", None, "unfaithful_tape"))
            dtype = str(self.trace.outputs[index].dtype).removeprefix("torch.")
            self._note("lossy_reference", dtype=dtype, error=own.relative_error)
            self.evidence["reference_error"] = own.relative_error
            break
        return None

    def _hidden_fault(self, measurement: Measurement) -> Finding | None:
        with replaying():
            found = subthreshold.subthreshold_fault(measurement)
        return self._at(*found) if found and not self.trace.program.has("opaque") else None

    def _passed(self, measurement: Measurement) -> Finding:
        stats = measurement.stats
        worst = max(stats, key=lambda stat: stat.rms_z)
        self.evidence |= {"relative_error": worst.relative_error, "rms_z": worst.rms_z}
        if self.trace.program.has("opaque"):
            return Finding("undecided", None, "opaque_reference")
        large = min(_LARGE_ERROR, _LARGE_EPS * _coarsest_eps(measurement))
        for index, stat in enumerate(stats):
            if stat.masked_count:
                facts = {"amount": stat.masked_count}
                return self._at(index, Finding("ill-posed", "non-finite", "edge_of_domain", facts))
            is_blunt = (stat.resolution or 0) > _BLUNT_RESOLUTION
            if is_blunt and stat.relative_error > large:
                self.evidence["relative_error"] = stat.relative_error
                finding = Finding("ill-posed", "ill-conditioned", "ill_conditioned", firm=True)
                return self._at(index, finding)
        return Finding("rounding", None, "within_rounding", firm=self._is_sure(measurement))

    def _is_sure(self, measurement: Measurement) -> bool:
        if self.precision.auto and (self.contract.matmul_operands or self.contract.conv_operands):
            exact_operands = replace(self.contract, matmul_operands=None, conv_operands=None)
            if not self.examine(measurement.actual, exact_operands).passes:
                self._note("needs_narrow_operands", contract=str(self.contract))
        found = list(caveats(measurement, self.trace))
        self.evidence["notes"] += found
        return not found and (measurement.resolution or 0) <= _BLUNT_RESOLUTION

    def _failed(self, measurement: Measurement) -> Finding:
        index = measurement.worst_output
        with replaying():
            difference = measurement.difference(index)
            if validity.differs_by_phases(measurement.program, difference):
                return self._at(index, Finding("ill-posed", "free-sign", "free_phase", firm=True))
            output, actual = measurement.program.outputs[index], measurement.actual[index]
            finding = wrong_choice(output, actual, measurement.config)
            finding = finding or diagnose(measurement, index, difference)
        stat = measurement.stats[index]
        if (
            finding.message_id == "step_overflows"
            and measurement.reference_stats[index].limit_ratio <= 1
        ):
            cause, message_id = finding.facts["format"], "kernel_overflows"
            finding = replace(finding, kind="precision-loss", cause=cause, message_id=message_id)
        if finding.message_id in ("unexplained", "marginal", "other_algebra"):
            finding = validity.shared_loss(self.trace.outputs[index], difference) or finding
        self.evidence |= location.figures(difference) | {"rms_z": stat.rms_z}
        if self.trace.program.has("opaque") or self.trace.reads_floats:
            is_small = stat.relative_error < _UNSEEN_EPS * _coarsest_eps(measurement)
            if is_small and not (finding.firm and finding.where.ranges):
                message_id = (
                    "reads_floats" if not self.trace.program.has("opaque") else "opaque_reference"
                )
                finding = Finding("undecided", None, message_id)
        if self.evidence["fallback_ops"]:
            self._note("fallback_used", ops=self.evidence["fallback_ops"])
        return self._at(index, self._unless_ill_posed(finding))

    def _unless_ill_posed(self, finding: Finding) -> Finding:
        is_settled = "explained" in finding.facts or finding.cause in ("zeros", "non-finite")
        if finding.kind != "bug" or is_settled:
            return finding
        reach = validity.reach_of_close_decisions(self.trace, self.contract, self.seed)
        if reach > (self.evidence.get("relative_error") or 0):
            return Finding("ill-posed", "kink", "close_decision")
        if finding.cause in ("scale", "sign") or self.reference is None:
            return finding
        wrong = self.evidence.get("mismatched", 0)
        return validity.unrepeatable(self.reference, self.trace, finding, wrong) or finding

    def _with_operands_allowed(
        self, finding: Finding, actual: list[Tensor]
    ) -> tuple[Finding, Measurement | None]:
        """Narrow operands are often a choice, which needs a tolerance; and they can hide a bug."""
        fields = {"matmul": "matmul_operands", "convolution": "conv_operands"}
        changes: dict[str, Any] = {fields[k]: finding.cause for k in finding.facts["products"]}
        measurement = self.examine(actual, replace(self.contract, **changes))
        if measurement.passes:
            is_confirmed = finding.facts.get("correlation", 0) > _FIRM_CORRELATION
            return replace(finding, firm=finding.firm or is_confirmed), measurement
        evidence = copy.deepcopy(self.evidence)
        if (second := self._failed(measurement)).kind == "bug":
            self._note("operands_too", format=finding.cause)
            return second, None
        self.evidence = evidence
        self._note("more_than_operands", format=finding.cause)
        return finding, None

    def _note(self, message_id: str, **facts: Any) -> None:
        if (note := {"finding": message_id, **facts}) not in self.evidence["notes"]:
            self.evidence["notes"].append(note)

    def _at(self, index: int, finding: Finding) -> Finding:
        where: Where = replace(finding.where, output=label(self.trace.paths[index]))
        return replace(finding, where=where)


def _coarsest_eps(measurement: Measurement) -> float:
    given = (format_of(value.dtype) for value in measurement.program.leaves)
    return coarsest(FLOAT64, *given, *measurement.config.formats).eps
