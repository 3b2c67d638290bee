"""Run both models, judge each module on its own inputs, then each op of those that differ."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...._analysis.problem import Problem
from ...._core.errors import InputError
from ...._core.finding import Finding
from ...._core.formats import dtype_name
from ...._core.progress import Progress
from ...._output.repro.saving import save_case
from ...._precision import PrecisionSpec
from ...._program.capture.isolation import Call
from ...._program.execute import evaluate_as_recorded
from ...._program.ir import Program, Value
from ...._program.lower import rewrite
from ...._program.settings import observed_precision
from ..disk_store import DiskStore
from .checks import EdgeCheck, EdgeJudge
from .compensation import compensate, outside
from .conclusion import SearchResult, conclude
from .models import ModelError, in_dtype_of, paired_models
from .op_search import find_guilty_ops
from .pairing import ModulePairing
from .passes import Backward, Forward, ModelPair


def locate_in_modules(
    actual: Callable[..., Any], reference: Call, precision: PrecisionSpec, save: Path | None
) -> Finding:
    reference, dtype = in_dtype_of(actual, reference)
    with DiskStore() as store, Progress() as progress:
        finding, case = _search(_models(actual, reference, precision, store, progress))
    if dtype is not None:
        finding = finding.with_note("narrower_model", dtype=dtype_name(dtype))
    if save is None or finding.passes:
        return finding
    call, observed = _alone(*case, reference.seed) if case else _whole(actual, reference)
    return save_case(save, finding, Problem.of(call, observed, precision))


def _models(
    function: Callable[..., Any],
    call: Call,
    precision: PrecisionSpec,
    store: DiskStore,
    progress: Progress,
) -> ModelPair:
    actual, reference = paired_models(function, call, store)
    progress.show("running both models")
    try:
        pairing = ModulePairing(actual, reference, store, grad=False)
    except ModelError as first:
        try:  # it may take gradients of its own
            pairing = ModulePairing(actual, reference, store, grad=True)
        except ModelError:
            raise InputError(str(first)) from first.__cause__
    _check_structure(pairing, function, call.function)
    observed = observed_precision(pairing.actual.devices | pairing.reference.devices)
    return ModelPair(
        actual, reference, pairing, EdgeJudge(precision, observed, call.seed), progress
    )


def _check_structure(pairing: ModulePairing, *functions: Any) -> None:
    names = [list(pairing.unpaired(side)) for side in (pairing.actual, pairing.reference)]
    are_modules = all(isinstance(each, torch.nn.Module) for each in functions)
    if are_modules and len(pairing.parents) == 1 and all(names) and not {*names[0]} & {*names[1]}:
        actual, reference = (", ".join(each[:4]) + ", ..." * (len(each) > 4) for each in names)
        raise InputError(
            f"the models have no submodule in common: actual calls {actual}, and the reference"
            f" calls {reference}. Give matching submodules the same names; or pass"
            " `lambda *args: model(*args)` as actual, to have the model judged as one piece"
        )


def _search(models: ModelPair) -> tuple[Finding, tuple[Value, Tensor] | None]:
    pairing = models.pairing
    forward = Forward(models, pairing.parents, pairing.parents)
    forward.run()
    if pairing.is_identical:  # a fused fast path may give other values than the recorded ops
        forward.checks = [_as_shared(check) for check in forward.checks]
    compensation = compensate(models, forward.checks)
    first = find_guilty_ops(
        forward, [each for each in compensation.checks if each.owner not in compensation.wholes]
    )
    boundaries = outside(pairing, compensation.wholes)
    backward = Backward(
        models, boundaries, boundaries - {each.check.owner for each in first.culprits}
    )
    # A wrong forward has a wrong backward too, which is no second fault. After a wrong shape
    # the graph cannot be cut, and so every later backward would inherit it.
    if not any(each.check.finding.cause == "shape" for each in first.culprits):
        backward.run()
    second = find_guilty_ops(backward, backward.checks)
    found = SearchResult(forward, backward, compensation, first.culprits + second.culprits)
    return conclude(models, found), first.case or second.case


def _as_shared(check: EdgeCheck) -> EdgeCheck:
    if check.is_shared:
        return check
    return replace(check, is_shared=True, finding=replace(check.finding, firm=False))


def _alone(value: Value, observed: Tensor, seed: int) -> tuple[Call, Tensor]:
    """The ops behind a value, as a function of their inputs."""
    program = Program([value])
    inputs = [leaf for leaf in program.leaves if leaf.role == "input"]

    def culprit(*tensors: Tensor) -> Tensor:
        given = {a: Value.leaf(b, "input") for a, b in zip(inputs, tensors, strict=True)}
        return evaluate_as_recorded(rewrite(program, moved=given))[0]

    return Call(culprit, tuple(leaf.data for leaf in inputs), {}, seed), observed


def _whole(actual: Callable[..., Any], reference: Call) -> tuple[Call, Any]:
    results, _ = replace(reference, function=actual).run("actual")
    return reference, list(results.values())
