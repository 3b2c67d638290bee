"""The case of a reference that can be called: from `judge`, or from `locate`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._analysis.pipeline import Trial
from ..._arrays.convert import is_array_like
from ..._core.errors import InputError, TraceError
from ..._core.tree import flatten
from ..._precision import Precision, PrecisionSpec, parse_precision
from ..._program.capture.isolation import Call
from ..._program.tensors import to_tensor
from ..._verdict import Verdict
from ..._workflows.judge import Result, judge_results, recorded, results_of
from ..cases.placing import Folder
from ..cases.writing import noting_the_place
from .material import ReproData, main_device, write
from .plans import COMPILER


def save_case(
    folder: Folder,
    verdict: Verdict,
    reference: Call,
    observed: Any,
    *,
    precision: PrecisionSpec | None = None,
    backend: str | None = None,
    device: torch.device | str | None = None,
) -> Verdict:
    """Write a case, and give `verdict` with its place in the report and `evidence["saved_case"]`.

    It never raises. If the case cannot be written, `evidence["save_error"]` and the report say
    why. So call `check_free(folder)` before the work. The reference is recorded and replayed
    once more here.

    Args:
        folder: New or empty.
        verdict: Stored as it is, whatever its kind.
        reference: A Module, a function or an `fx.GraphModule`, with its inputs. The script holds
            its ATen ops, and the case every weight that they read.
        observed: What the thing under test gave on those inputs: tensors or arrays, nested or not.
        request: The contract. If left out, the one that the verdict names.
        backend: The name of what is under test. With "torch.compile" or "inductor" the script
            compiles the program and runs it again. Any other name is only reported.
        device: Where it ran, if not where `observed` lies. The script runs the program there.
    """

    def save() -> Path:
        leaves = {path: leaf for path, leaf in flatten(observed).items() if is_array_like(leaf)}
        result = {path: to_tensor(leaf, "observed") for path, leaf in leaves.items()}
        devices = {leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor)}
        devices = devices if device is None else {torch.device(device)}
        trial = None
        with suppress(TraceError):
            call, trace = recorded(reference, devices)
            trial = Trial(trace, precision or _precision_of(verdict), call.seed, call)
        data = ReproData(verdict, result, trial, reference, backend, main_device(devices))
        return write(Path(folder), data)

    return noting_the_place(verdict, save)


def judge_and_save(
    folder: Path,
    actual: Any,
    reference: Call,
    precision: PrecisionSpec,
    watch: Callable[[Trial], None] = lambda trial: None,
) -> Verdict:
    """`judge`, and the case of any verdict but rounding. The trial that found it is reused."""
    results, devices = results_of(actual, reference)
    trials: list[Trial] = []
    verdict = judge_results(results, devices, reference, precision, trials.append)
    for trial in trials:
        watch(trial)
    if verdict:
        return verdict
    tried: list[tuple[Result, Trial | None]] = list(zip(results, trials, strict=False))
    result, worst = max(tried, key=lambda pair: _limit_ratio(pair[1]), default=(results[0], None))
    backend = COMPILER if _is_compiled(actual) else None
    data = ReproData(verdict, result, worst, reference, backend, main_device(devices))
    if worst and worst.reference:  # its twin on the CPU, if the device could not be recorded
        data = replace(data, call=worst.reference)
    return noting_the_place(verdict, lambda: write(folder, data))


def _limit_ratio(trial: Trial | None) -> float:
    if trial is None or trial.measurement is None:  # another shape or structure
        return float("inf")
    return max(stat.limit_ratio for stat in trial.measurement.stats)


def _is_compiled(actual: Any) -> bool:
    return hasattr(actual, "_torchdynamo_orig_callable") or hasattr(actual, "_orig_mod")


def _precision_of(verdict: Verdict) -> PrecisionSpec:
    try:
        return parse_precision(verdict.precision)
    except InputError:  # a Precision that has no name
        return PrecisionSpec(Precision())
