"""Record the reference, run what is under test, and try each distinct result."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._analysis.pipeline import Trial
from .._analysis.tolerance.derive import SideNoise, ToleranceModel, against_the_reference
from .._core.budget import require
from .._core.errors import InputError, TooLarge, TraceError, describe
from .._core.progress import Progress
from .._core.tree import Path, flatten
from .._precision import PrecisionSpec
from .._program.capture.isolation import Call
from .._program.capture.trace import Trace, record
from .._program.settings import replaying
from .._program.tensors import to_tensor
from .._verdict import Finding, Tolerance, Verdict, Where

Result = dict[Path, Tensor]

# A fault that strikes every other run shows as a difference in three runs out of four.
_RUNS = 3


def judge(
    actual: Any,
    reference: Call,
    precision: PrecisionSpec,
    watch: Callable[[Trial], None] | None = None,
) -> Verdict:
    """`watch` is given each trial, for a caller that will draw its errors."""
    return judge_results(*results_of(actual, reference), reference, precision, watch)


def judge_results(
    results: list[Result],
    devices: set[torch.device],
    reference: Call,
    precision: PrecisionSpec,
    watch: Callable[[Trial], None] | None = None,
) -> Verdict:
    outputs = sum(tensor.nbytes for tensor in results[0].values())
    require(reference.argument_bytes + outputs, "running the reference on copies of its arguments")
    try:
        with Progress("running the reference") as progress:
            reference, trace = recorded(reference, devices)
            progress.show("judging")
            verdicts = []
            for result in results:
                trial = Trial(trace, precision, reference.seed, reference)
                verdicts.append(_tried(trial, result))
                if watch:
                    watch(trial)
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - the caller's test must not die of our fault
        return obstacle(error).verdict(str(precision.declared))
    return verdicts[0] if len(verdicts) == 1 else _varying(verdicts)


def _tried(trial: Trial, result: Result) -> Verdict:
    verdict = trial.verdict(result)
    return replace(verdict, tolerance=against_the_reference(trial.fit)) if trial.fit else verdict


def tolerance(reference: Call, precision: PrecisionSpec) -> Tolerance:
    """For any two kernels that keep the contract."""
    try:
        _, trace = recorded(reference, set())
        if trace.program.has("opaque"):
            raise TraceError("part of it runs outside PyTorch")
        measurement = Trial(trace, precision, reference.seed).examine(trace.outputs)
        with replaying():
            return ToleranceModel((SideNoise(measurement), SideNoise(measurement))).tolerance
    except TraceError as error:
        place = f" at {error.op}" if error.op else ""
        raise InputError(f"the reference cannot be replayed{place}: {error}") from error


def recorded(reference: Call, devices: set[torch.device]) -> tuple[Call, Trace]:
    """Some devices give no access to their storage. The same ops on the CPU then serve."""
    try:
        return reference, record(reference, devices)
    except TraceError:
        if any(device.type != "cpu" for device in reference.devices):
            with suppress(InputError, TraceError):
                twin = reference.on_cpu()
                return twin, record(twin, devices | reference.devices)
        raise


def obstacle(error: Exception) -> Finding:
    facts = {"reason": str(error), "traceback": "".join(traceback.format_exception(error))}
    if isinstance(error, TooLarge):
        return Finding("undecided", None, "too_large", facts)
    if isinstance(error, TraceError):
        return Finding("undecided", None, "cannot_follow", facts, where=Where(op=error.op))
    return Finding("undecided", None, "analysis_failed", facts | {"reason": describe(error)})


def results_of(actual: Any, reference: Call) -> tuple[list[Result], set[torch.device]]:
    if not callable(actual):
        leaves = flatten(actual)
        if not leaves:
            raise InputError(f"actual is {type(actual).__name__}, with no array in it")
        devices = {leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor)}
        return [{path: to_tensor(leaf, "actual") for path, leaf in leaves.items()}], devices
    distinct: list[Result] = []
    for _ in range(_RUNS):
        result, devices = replace(reference, function=actual).run("actual")
        if not result:
            raise InputError("actual returned no tensor; only returned values are judged")
        if not any(_identical(result, earlier) for earlier in distinct):
            distinct.append(result)
    return distinct, devices


def _identical(first: Result, second: Result) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)

    return first.keys() == second.keys() and all(
        a.shape == b.shape and bits(a).equal(bits(b))
        for a, b in zip(first.values(), second.values(), strict=True)
    )


def _varying(verdicts: list[Verdict]) -> Verdict:
    """The same input gave several results."""
    runs = {"runs": _RUNS, "results": len(verdicts)}
    worst = max(verdicts, key=lambda v: (v.kind == "bug", not v, v.evidence.get("rms_z", 0)))
    if worst.kind == "rounding":
        finding = Finding("rounding", "nondeterministic", "harmless_order", runs)
    elif worst.kind == "bug" and not _share_one_fault(verdicts):
        finding = Finding("bug", "race", "race", runs, where=worst.where or Where())
    else:
        notes = [{"finding": "varies", **runs}, *worst.evidence.get("notes", [])]
        return replace(worst, evidence=worst.evidence | {"notes": notes})
    finding = replace(finding, firm=worst.confidence == "firm" or finding.cause == "race")
    evidence = {key: item for key, item in worst.evidence.items() if key != "finding"}
    return finding.verdict(worst.precision or "", evidence, worst.resolution, worst.tolerance)


def _share_one_fault(verdicts: list[Verdict]) -> bool:
    """A steady fault under a harmless change of order has the same size in sigma each time."""
    sizes = [verdict.evidence.get("rms_z", 0.0) for verdict in verdicts]
    same_place = len({(verdict.kind, verdict.cause, verdict.where) for verdict in verdicts}) == 1
    return same_place and max(sizes) - min(sizes) <= 1
