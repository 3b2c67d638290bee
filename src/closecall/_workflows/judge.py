"""`judge`: run what is under test, and assess each distinct result that it gives."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from .._analysis.pipeline import Assessment, Policy
from .._analysis.problem import Outputs, Problem
from .._analysis.tolerance.derive import SideNoise, ToleranceModel
from .._core.budget import require
from .._core.errors import InputError, TraceError
from .._core.finding import Finding, Tolerance, combine
from .._core.progress import Progress
from .._precision import PrecisionSpec
from .._program import compat
from .._program.capture.isolation import Call
from .._program.capture.trace import record_anywhere
from .._program.settings import replaying
from .._program.tensors import same_bits

# Derived: a fault that strikes every other run shows as a difference in three runs out of four.
_RUNS = 3
_POLICY = Policy(raises=(InputError,))


def judge(
    actual: Any, reference: Call, precision: PrecisionSpec, save: Path | None = None
) -> tuple[Finding, Assessment]:
    """The finding, and the assessment of the worst result."""
    first, *others = _problems(actual, reference, precision)
    outputs = sum(tensor.nbytes for tensor in first.observed.values())
    require(reference.argument_bytes + outputs, "running the reference on copies of its arguments")
    with Progress("judging"):
        assessments = [Assessment(first, _POLICY)]
        if trace := assessments[0].trace:
            assessments += [Assessment(replace(each, reference=trace), _POLICY) for each in others]
        finding = _of_all_runs(assessments) if callable(actual) else assessments[0].with_tolerance()
    worst = max(assessments, key=_limit_ratio)
    if save is not None and not finding.passes:
        from .._output.repro.dry_run import COMPILER
        from .._output.repro.saving import save_case

        backend = COMPILER if compat.is_compiled(actual) else None
        finding = save_case(save, finding, worst.problem, worst.measurement, backend)
    return finding, worst


def tolerance(reference: Call, precision: PrecisionSpec) -> Tolerance:
    """For any two kernels that keep the contract."""
    try:
        trace = record_anywhere(reference, set())
        if trace.program.has("opaque"):
            raise TraceError("part of it runs outside PyTorch")
        problem = Problem(trace, dict(zip(trace.paths, trace.outputs, strict=True)), precision)
        measurement = Assessment(problem, Policy(raises=(Exception,))).measurement
        assert measurement is not None
        with replaying():
            return ToleranceModel((SideNoise(measurement), SideNoise(measurement))).tolerance
    except TraceError as error:
        place = f" at {error.op}" if error.op else ""
        raise InputError(f"the reference cannot be replayed{place}: {error}") from error


def _problems(actual: Any, reference: Call, precision: PrecisionSpec) -> list[Problem]:
    if not callable(actual):
        return [Problem.of(reference, actual, precision)]
    distinct: list[Problem] = []
    for _ in range(_RUNS):
        result, devices = replace(reference, function=actual).run("actual")
        if not result:
            raise InputError("actual returned no tensor; only returned values are judged")
        if not any(_are_identical(result, each.observed) for each in distinct):
            distinct.append(Problem(reference, result, precision, devices))
    return distinct


def _are_identical(first: Outputs, second: Outputs) -> bool:
    return first.keys() == second.keys() and all(same_bits(first[p], second[p]) for p in first)


def _limit_ratio(assessment: Assessment) -> float:
    if assessment.measurement is None:  # another shape or structure
        return float("inf")
    return max(stat.limit_ratio for stat in assessment.measurement.stats)


def _of_all_runs(assessments: list[Assessment]) -> Finding:
    findings = [each.with_tolerance() for each in assessments]
    lead = combine(findings, lambda each: -each.facts.get("rms_z", 0))
    if len(findings) == 1:
        return lead.with_facts(is_repeatable=True) if lead.is_fault else lead
    runs: dict[str, Any] = {"runs": _RUNS, "results": len(findings)}
    if lead.passes:
        harmless = Finding("rounding", "nondeterministic", "harmless_order", runs, lead.firm)
        return replace(lead.overruled_by(harmless), tolerance=lead.tolerance)
    if lead.kind == "bug" and _differ_beyond_rounding(assessments):
        return lead.overruled_by(Finding("bug", "race", "race", runs, True, lead.where))
    return lead.with_note("varies", **runs)


def _differ_beyond_rounding(assessments: list[Assessment]) -> bool:
    """From each other: a steady fault under a harmless change of order is no race."""
    measurements = [each.measurement for each in assessments if each.error is None]
    if not all(measurements):  # another shape or structure
        return any(measurements)
    first, *others = filter(None, measurements)
    with replaying():
        return any(first.is_far_from(other.actual) for other in others)
