"""What a measurement allows one to claim. These rules hold for every entry point."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._arrays.compare.difference import Difference
from .._core.finding import Finding, Note
from .._core.formats import FLOAT64, Format, coarsest, dtype_name, format_of
from .._core.thresholds import CLEARLY_BEYOND, LOW_RESOLUTION
from .._program.settings import replaying
from .._program.tensors import widen
from . import validity
from .diagnose.causes import diagnose
from .diagnose.subthreshold import subthreshold_fault
from .measure.measurement import Measurement, ResidualStats
from .problem import Problem

# Calibrated: a pass of low resolution that is this far off would have passed garbage too. In a
# wide format, an error that has taken 8 bits is as large.
_LARGE_ERROR, _LARGE_EPS = 0.05, 256
# Calibrated: values that the trace holds as given were rounded too, by some tens of eps at most.
_UNSEEN_EPS = 64
# Calibrated: a fault that is unrelated to a replay does not foretell a quarter of its variance.
_FIRM_CORRELATION = 0.5
# Derived: bfloat16 matmuls, switched on only while the reference ran, give about 0.7 * 2^-7.
_SWITCHED_ERROR = 0.005
# Calibrated: a plain loop over 10,000 terms loses 30 times more than a tree does. Over ten million
# terms it loses 1,000 eps, which is worth a remark if it is thrice the reference's own error.
_FAR_ABOVE_REFERENCE, _MANY_EPS, _ABOVE_REFERENCE = 30, 1000, 3
# Calibrated: the model is the noisiest correct kernel, and real ones of some size stay under this.
_CROWDED_RMS, _CROWDED_ELEMENTS = 1.25, 256


def of_mismatch(problem: Problem, finding: Finding) -> Finding:
    """The outputs are not of the reference's number, shape or kind."""
    return _unless_ill_posed(problem, finding, {})


def of_measurement(
    problem: Problem, measurement: Measurement, search_subthreshold: bool
) -> tuple[Finding, Measurement | None]:
    """Also gives the measurement under a contract that the result fits, if it may keep one."""
    trace, lossy = problem.trace, _lossy_reference_output(problem, measurement)
    method = {
        "lanes": measurement.samples,
        "fallback_ops": validity.fallback_ops(measurement.program),
    }
    error = 0.0 if lossy is None else measurement.reference_stats[lossy].relative_error
    is_far = lossy is not None and error > _SWITCHED_ERROR
    if lossy is not None and is_far and not validity.is_faithful(trace, measurement.program, lossy):
        return problem.at_output(lossy, Finding("undecided", None, "unfaithful_tape", method)), None
    if measurement.passes:
        hidden = _subthreshold_fault(problem, measurement) if search_subthreshold else None
        finding = hidden or _of_pass(problem, measurement)
        fit = measurement if finding.passes else None
    else:
        finding, fit = _with_operands_allowed(
            problem, measurement, _of_failure(problem, measurement)
        )
    if lossy is not None:
        dtype = dtype_name(trace.outputs[lossy].dtype)
        finding = finding.with_note("lossy_reference", dtype=dtype, error=error)
        finding = finding.with_facts(reference_error=error)
    return replace(finding, facts=method | finding.facts, resolution=measurement.resolution), fit


def _lossy_reference_output(problem: Problem, measurement: Measurement) -> int | None:
    """The first at which the reference's own run is beyond rounding. Only a call has one."""
    stats = enumerate(measurement.reference_stats if problem.trace.call else ())
    return next((i for i, own in stats if own.limit_ratio > CLEARLY_BEYOND and own.rms_z > 1), None)


def _coarsest_eps(measurement: Measurement) -> float:
    given = (format_of(value.dtype) for value in measurement.program.leaves)
    return coarsest(FLOAT64, *given, *measurement.config.formats).eps


# Within the error bound


def _subthreshold_fault(problem: Problem, measurement: Measurement) -> Finding | None:
    if problem.trace.program.has("opaque"):
        return None
    with replaying():
        found = subthreshold_fault(measurement)
    return found and problem.at_output(*found)


def _of_pass(problem: Problem, measurement: Measurement) -> Finding:
    noisiest = max(measurement.stats, key=lambda stat: stat.rms_z)
    figures = {"relative_error": noisiest.relative_error, "rms_z": noisiest.rms_z}
    if finding := next(_objections(problem, measurement), None):
        return replace(finding, facts=figures | finding.facts)
    caveats = tuple(_caveats(problem, measurement))
    is_firm = not caveats and (measurement.resolution or 0) <= LOW_RESOLUTION
    notes = (*_switches_relied_on(problem, measurement), *caveats)
    return Finding("rounding", None, "within_rounding", figures, is_firm, notes=notes)


def _objections(problem: Problem, measurement: Measurement) -> Iterator[Finding]:
    """Why a result that is within the bound is still not called `rounding`."""
    if problem.trace.program.has("opaque"):
        yield Finding("undecided", None, "opaque_reference")
    large = min(_LARGE_ERROR, _LARGE_EPS * _coarsest_eps(measurement))
    for index, stat in enumerate(measurement.stats):
        if stat.masked_count:
            finding = Finding("ill-posed", "non-finite", "edge_of_domain")
            yield problem.at_output(index, finding.with_facts(amount=stat.masked_count))
        if (stat.resolution or 0) > LOW_RESOLUTION and stat.relative_error > large:
            finding = Finding("ill-posed", "ill-conditioned", "ill_conditioned", firm=True)
            yield problem.at_output(index, finding.with_facts(relative_error=stat.relative_error))


def _switches_relied_on(problem: Problem, measurement: Measurement) -> Iterator[Note]:
    contract = problem.contract
    is_cut = problem.precision.auto and (contract.matmul_operands or contract.conv_operands)
    if is_cut and not measurement.under(matmul_operands=None, conv_operands=None).passes:
        yield Note("needs_narrow_operands", {"contract": str(contract)})


def _caveats(problem: Problem, measurement: Measurement) -> Iterator[Note]:
    """What keeps a pass from being firm."""
    if note := next(_caveats_of_size(measurement), None):
        yield note
    if ops := validity.self_checked_ops(measurement.program):
        yield Note("replayed_by_itself", {"ops": ops})
    if problem.trace.reads_floats:
        yield Note("reads_floats", {})
    is_blank = measurement.resolution is None and measurement.config.total
    if is_blank and not any(widen(each).isfinite().any() for each in measurement.actual):
        yield Note("nothing_finite", {})
    if ops := validity.fallback_ops(measurement.program):
        yield Note("fallback_used", {"ops": ops})


def _caveats_of_size(measurement: Measurement) -> Iterator[Note]:
    contract = measurement.contract
    formats = contract.matmul_operands, contract.conv_operands, contract.accumulator
    is_declared = any(formats) or contract.intermediates not in ("narrow", "wide")
    outputs = measurement.stats, measurement.reference_stats, measurement.config.formats
    for stat, own, format in zip(*outputs, strict=True):
        if format and not is_declared and contract.math_library == "standard":
            yield from _far_above(stat, own, format)
        if format and stat.rms_z > _CROWDED_RMS and stat.count >= _CROWDED_ELEMENTS:
            yield Note("little_room", {})


def _far_above(stat: ResidualStats, own: ResidualStats, format: Format) -> Iterator[Note]:
    times = stat.relative_error / max(own.relative_error, format.eps)
    is_large = stat.relative_error > _MANY_EPS * format.eps and times > _ABOVE_REFERENCE
    if is_large or times > _FAR_ABOVE_REFERENCE:
        yield Note("far_above_reference", {"times": times})


# Beyond the error bound


def _of_failure(problem: Problem, measurement: Measurement) -> Finding:
    index = measurement.worst_output
    with replaying():
        difference = measurement.difference(index)
        if validity.differs_by_phases(measurement.program, difference):
            finding = Finding("ill-posed", "free-sign", "free_phase", firm=True)
            return problem.at_output(index, finding)
        finding = diagnose(measurement, index, difference)
    figures = difference.figures | {"rms_z": measurement.stats[index].rms_z}
    finding = _beside_the_reference(measurement, difference, finding)
    finding = _unless_unseen(problem, measurement, finding)
    finding = _unless_ill_posed(problem, finding, figures)
    if ops := validity.fallback_ops(measurement.program):
        finding = finding.with_note("fallback_used", ops=ops)
    return problem.at_output(index, replace(finding, facts=figures | finding.facts))


def _beside_the_reference(
    measurement: Measurement, difference: Difference, finding: Finding
) -> Finding:
    """The reference's own run shows whether an overflow or a small error was to be avoided."""
    if measurement.reference_output is None:
        return finding
    index, said = measurement.worst_output, finding.message_id
    if said == "step_overflows" and measurement.reference_stats[index].limit_ratio <= 1:
        format = finding.facts["format"]
        return replace(finding, kind="precision-loss", cause=format, message_id="kernel_overflows")
    if said in ("unexplained", "marginal", "other_algebra"):
        return validity.shared_loss(measurement.reference_output[index], difference) or finding
    return finding


def _unless_unseen(problem: Problem, measurement: Measurement, finding: Finding) -> Finding:
    """A small error may be the rounding of values that the trace had to take as given."""
    is_opaque = problem.trace.program.has("opaque")
    if not (is_opaque or problem.trace.reads_floats) or (finding.firm and finding.where.ranges):
        return finding
    error = measurement.stats[measurement.worst_output].relative_error
    if error < _UNSEEN_EPS * _coarsest_eps(measurement):
        return Finding("undecided", None, "opaque_reference" if is_opaque else "reads_floats")
    return finding


def _unless_ill_posed(problem: Problem, finding: Finding, figures: dict[str, Any]) -> Finding:
    """A branch that rounding can flip, or other random numbers, would look like a bug."""
    is_settled = "explained" in finding.facts or finding.cause in ("zeros", "non-finite", "dtype")
    if finding.kind != "bug" or is_settled:
        return finding
    reach = validity.reach_of_close_decisions(problem.trace, problem.contract)
    if reach > (figures.get("relative_error") or 0):
        return Finding("ill-posed", "kink", "close_decision")
    if finding.cause in ("scale", "sign"):
        return finding
    return validity.unrepeatable(problem.trace, finding, figures.get("mismatched", 0)) or finding


def _with_operands_allowed(
    problem: Problem, measurement: Measurement, finding: Finding
) -> tuple[Finding, Measurement | None]:
    """Narrow operands are often a choice, which needs a tolerance; and they can hide a bug."""
    if finding.message_id != "narrow_operands":
        return finding, None
    fields = {"matmul": "matmul_operands", "convolution": "conv_operands"}
    looser = measurement.under(**{fields[k]: finding.cause for k in finding.facts["products"]})
    if looser.passes:
        is_confirmed = finding.facts.get("correlation", 0) > _FIRM_CORRELATION
        return replace(finding, firm=finding.firm or is_confirmed), looser
    if (second := _of_failure(problem, looser)).kind == "bug":
        return second.with_note("operands_too", format=finding.cause), None
    return finding.with_note("more_than_operands", format=finding.cause), None
