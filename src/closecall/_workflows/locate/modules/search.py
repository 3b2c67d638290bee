"""Judge each module on its own inputs, and then each op of those that differ."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...._analysis.pipeline import failure_finding
from ...._analysis.problem import Problem
from ...._core.errors import InputError
from ...._core.finding import Finding, Note, Where, coarsest_resolution, combine_culprits
from ...._core.formats import dtype_name
from ...._core.progress import Progress
from ...._core.tree import label
from ...._output.repro.saving import save_case
from ...._precision import PrecisionSpec
from ...._program import compat
from ...._program.capture.isolation import Call
from ...._program.execute import evaluate_as_recorded
from ...._program.ir import Program, Value
from ...._program.lower import rewrite
from ...._program.settings import observed_precision
from ..disk_store import DiskStore
from .calls import ROOT, ModuleCall
from .checks import EdgeCheck, EdgeJudge
from .compensation import Compensation, compensate, outside
from .models import ModelError, in_dtype_of, paired_models
from .op_search import ModuleCulprit, find_guilty_ops
from .pairing import ModulePairing
from .passes import Backward, Forward, ModelPair, is_weight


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


@dataclass
class SearchResult:
    forward: Forward
    backward: Backward
    compensation: Compensation
    culprits: list[ModuleCulprit]

    @property
    def checks(self) -> list[EdgeCheck]:
        return self.compensation.checks + self.backward.checks


def conclude(models: ModelPair, found: SearchResult) -> Finding:
    culprits: dict[Any, Finding] = {}
    for culprit in found.culprits:
        where = (finding := _placed(models, culprit)).where
        # One line is one fault however often it runs, and one backward however many results.
        is_backward = culprit.check.edge.role == "gradient"
        line = where.module, where.file, where.line
        culprits.setdefault((culprit.check.owner.module,) if is_backward else line, finding)
    finding = combine_culprits([*culprits.values()], lambda: _without_culprit(models, found))
    notes = tuple(_notes(models, found, finding.passes))
    is_doubted = finding.passes and any(note.message_id != "judged_as_one" for note in notes)
    finding = replace(finding, notes=notes + finding.notes, firm=finding.firm and not is_doubted)
    layers, compared = list(_layers(models, found)), found.backward.compared
    return finding.under(models.judge.contract).with_facts(
        layers=layers, gradients_compared=compared
    )


def _placed(models: ModelPair, culprit: ModuleCulprit) -> Finding:
    check, source = culprit.check, culprit.source
    edge, known = check.edge, check.finding.where
    name = check.owner.module
    if source and source.module and _is_within(models, source.module, name):
        name = source.module
    file, line = (source.file, source.line) if source and source.file else _forward(models, name)
    where = Where(
        output=label(edge.path) if edge[:2] == (ROOT, "output") else None,
        ranges=known.ranges,
        module=name or None,
        op=source.op if source else known.op,
        file=file,
        line=line,
    )
    facts: dict[str, Any] = {"pass": "backward" if edge.role == "gradient" else "forward"}
    if check.owner.turn:
        facts["call"] = check.owner.turn + 1
    if edge.role == "input" and not check.is_placed:
        facts["argument_of"] = edge.call.module
    if edge.role == "gradient":
        facts["gradient_of"] = _variable(check)
    if culprit.reference and culprit.reference.file:
        own = culprit.reference
        facts["in_reference"] = {"op": own.op, "file": own.file, "line": own.line}
    finding = replace(check.finding, where=where).with_facts(**facts)
    return finding.with_note("reference_shares_it") if check.is_shared else finding


def _is_within(models: ModelPair, inner: str, outer: str) -> bool:
    """Whether an op's module, which was not judged alone, is the better name for the place."""
    is_paired = any(call.module == inner for call in models.pairing.parents)
    is_known = inner.startswith(f"{outer}.") and inner in models.reference.names.modules
    return not is_paired and (is_known or not outer)


def _variable(check: EdgeCheck) -> str:
    if is_weight(check.edge):
        return str(check.edge.path[0])
    module, _, role, *path = check.edge.path
    return f"input {path[1]!r}" if role == "input" else f"the output of {module}"


def _forward(models: ModelPair, name: str) -> tuple[str | None, int | None]:
    module = models.actual.names.modules.get(name)
    function = models.actual.call.function if not name else module
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)  # type: ignore[arg-type]
    return (code.co_filename, code.co_firstlineno) if code else (None, None)


def _without_culprit(models: ModelPair, found: SearchResult) -> Finding:
    if (error := found.forward.error) is not None:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        return failure_finding(cause)
    for check in found.checks:
        if check.is_open:
            return _placed(models, ModuleCulprit(check))
    resolution = coarsest_resolution(c.finding for c in found.checks if c.finding.passes)
    facts = {
        "modules": len({call.module for call in models.pairing.parents}) - 1,
        "gradients_compared": found.backward.compared,
        "drift": models.pairing.total_errors.get(ROOT),
    }
    return Finding("rounding", None, "no_culprit", facts, True, resolution=resolution)


def _notes(models: ModelPair, found: SearchResult, passes: bool) -> Iterator[Note]:
    pairing = models.pairing
    blamed = {culprit.check.owner for culprit in found.culprits}
    sides = [pairing.unpaired(side) for side in (pairing.actual, pairing.reference)]
    only = [[name for name, at in side.items() if passes or at in blamed] for side in sides]
    if any(only):
        parts = [models.actual.call.function, *models.actual.names.modules.values()]
        is_compiled = any(map(compat.is_compiled, parts))
        facts = {"actual": only[0], "reference": only[1], "is_compiled": is_compiled}
        yield Note("unpaired_modules", facts)
    if found.compensation.wholes:
        names = [call.module for call in pairing.parents if call in found.compensation.wholes]
        yield Note("judged_as_one", {"modules": names})
    for call, size in found.compensation.nearly.items():
        yield Note("nearly_cancels", {"module": call.module, "error": size})
    if found.forward.error and found.culprits:
        yield Note("ended_early", {"reason": str(found.forward.error)})
    if not passes:
        return
    if error := found.backward.error:
        yield Note("backward_left_out", {"modules": [], "reason": str(error)})
    elif skipped := found.backward.skipped:
        names, reason = [call.module for call in skipped], next(iter(skipped.values()))
        yield Note("backward_left_out", {"modules": names, "reason": reason})
    if unsure := [check for check in found.checks if not check.finding.passes]:
        names = list(dict.fromkeys(check.owner.module for check in unsure))
        yield Note("not_settled", {"modules": names, "why": unsure[0].finding})


def _layers(models: ModelPair, found: SearchResult) -> Iterator[dict[str, Any]]:
    pairing = models.pairing
    own: dict[ModuleCall, list[EdgeCheck]] = {}
    for check in found.checks:
        own.setdefault(check.owner, []).append(check)
    guilty = {each.check.owner: each.check.finding.kind for each in reversed(found.culprits)}
    for call in pairing.parents:
        checks = own.get(call, [])
        forward = [check for check in checks if check.edge.role != "gradient"]
        doubt = next((c.finding.kind for c in checks if c.is_open), None)
        yield {
            "module": call.module,
            "call": call.turn + 1,
            "depth": len(pairing.lineage(call)) - 1,
            "kind": guilty.get(call) or doubt or "rounding",
            "own_error": max((check.error for check in forward), default=0.0),
            "total_error": pairing.total_errors.get(call),
            "resolution": coarsest_resolution(check.finding for check in forward),
        }
