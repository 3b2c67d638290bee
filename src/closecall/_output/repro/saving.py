"""Save a finding and its problem as a case: the arrays, the exact result and the script."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._analysis.measure.measurement import Measurement, measure
from ..._analysis.problem import Outputs, Problem, comparable
from ..._arrays.convert import Array, to_numpy
from ..._core.errors import TraceError
from ..._core.finding import Finding
from ..._core.tree import StructureMismatch, align
from ..._program.capture.isolation import Call
from ..._program.capture.trace import Trace
from ..._program.settings import replaying, settings_kept
from ..._verdict import render
from ..cases.case import Case, outputs_at
from ..cases.storage import try_saving, write_case
from . import dry_run
from .inputs import ProgramInputs
from .listing import listing_of


@dataclass(frozen=True)
class ReproData:
    finding: Finding
    problem: Problem
    measurement: Measurement | None = None  # if one is at hand
    backend: str | None = None
    test: dict[str, Any] | None = None
    may_be_compiled: bool = False  # the script compiles, if that turns out to give the failure


def save_case(
    folder: Path,
    finding: Finding,
    problem: Problem,
    measurement: Measurement | None = None,
    backend: str | None = None,
) -> Finding:
    """Write a case, and give `finding` with its place, or with why it could not be written.

    `backend` names what is under test. With "torch.compile" or "inductor" the script compiles the
    program and runs it again. Any other name is only reported.
    """
    data = ReproData(finding, problem, measurement, backend)
    return try_saving(finding, partial(write_repro, folder, data))


def write_repro(folder: Path, data: ReproData, numbered: bool = False) -> Path:
    problem, observed = data.problem, data.problem.observed
    trace: Trace | None = None
    try:
        trace = problem.trace
        call, expected = trace.call, dict(zip(trace.paths, trace.outputs, strict=True))
    except TraceError:
        assert isinstance(problem.reference, Call)
        call, expected = problem.reference, problem.reference.run("the reference")[0]
    with suppress(StructureMismatch):
        observed = dict(zip(expected, align(observed, list(expected)), strict=True))
    observed = {path: _as_judged(each, expected.get(path)) for path, each in observed.items()}
    with settings_kept(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
        outputs = outputs_at(expected | observed)
        keys = {output.path: output.key for output in outputs}
        inputs = ProgramInputs(trace, call)
        case = Case(
            render(data.finding),
            outputs,
            {
                "inputs": inputs.memories,
                "observed": _arrays(observed, keys),
                "expected": _arrays(expected, keys),
            },
            list(inputs.records.values()),
            call=inputs.call,
            contract={"name": str(problem.contract), **asdict(problem.contract)} if trace else None,
            backend=data.backend,
            device=_main_device(problem.devices),
            test=data.test,
        )
        measurement = (data.measurement or _measurement(problem, observed)) if trace else None
        if measurement:
            case = _with_exact(case, measurement)
        due = [keys[path] for path in expected]
        listing = listing_of(trace.program, inputs.records, due) if trace else None
        script = partial(dry_run.checked_script, case, listing, measurement, data.may_be_compiled)
        return write_case(folder, case, script, numbered)


def _main_device(devices: set[torch.device]) -> str | None:
    return min(map(str, devices), key=lambda name: (name == "cpu", name), default=None)


def _as_judged(observed: Tensor, expected: Tensor | None) -> Tensor:
    """The script rounds the exact result to the observed dtype, so integers would hide errors."""
    is_whole = not (observed.is_floating_point() or observed.is_complex())
    is_float_due = expected is not None and expected.is_floating_point()
    return observed.double() if is_whole and is_float_due else observed


def _arrays(result: Outputs, keys: dict[Any, str]) -> dict[str, Array]:
    return {keys[path]: to_numpy(tensor, keys[path]) for path, tensor in result.items()}


def _measurement(problem: Problem, observed: Outputs) -> Measurement | None:
    """The reference's own output stands in for one that has another shape, or is missing."""
    trace = problem.trace
    paired: list[Tensor] = []
    for path, due, reference in zip(trace.paths, trace.program.outputs, trace.outputs, strict=True):
        fits = path in observed and tuple(observed[path].shape) == due.shape
        tensor = comparable(observed[path], due) if fits else None
        paired.append(reference if tensor is None else tensor)
    try:
        return measure(trace, paired, trace.outputs, problem.contract)
    except Exception:  # noqa: BLE001 - the verdict says so, and the case does without
        return None


def _with_exact(case: Case, measurement: Measurement) -> Case:
    exact, sigma, limit = {}, {}, None
    for index, output in enumerate(case.outputs[: len(measurement.actual)]):
        with replaying():
            difference = measurement.whole_difference(index)
        exact[output.key], sigma[output.key] = difference.expected, difference.sigma
        limit = float(np.ceil(100 * difference.limit) / 100)
    return replace(case, arrays=case.arrays | {"exact": exact, "sigma": sigma}, limit=limit)
