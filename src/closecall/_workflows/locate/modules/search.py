"""Judge each module on its own inputs, and then each op of those that differ."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from ...._analysis.divergence import Span
from ...._analysis.pipeline import failure_finding
from ...._analysis.problem import Problem
from ...._core.errors import InputError
from ...._core.finding import Finding, Note, Where, coarsest_resolution, combine_culprits
from ...._core.formats import dtype_name
from ...._core.progress import Progress
from ...._core.tree import label
from ...._output.repro.saving import save_case
from ...._precision import PrecisionSpec
from ...._program import compat, ops
from ...._program.capture.isolation import Call
from ...._program.execute import evaluate_as_recorded
from ...._program.ir import Program, Source, Value
from ...._program.lower import rewrite
from ...._program.settings import observed_precision
from ..disk_store import DiskStore
from .calls import ROOT, ModuleCall
from .checks import EdgeCheck, EdgeJudge
from .compensation import Compensation, compensate, outside
from .models import Model, ModelError, in_dtype_of, paired_models
from .op_search import ModuleCulprit, find_guilty_ops
from .pairing import ModulePairing
from .passes import Backward, Forward, ModelPair, is_weight

_LAYOUT = ops.KEEPS_ORDER | ops.STRIDED_RESHAPES | ops.BROADCASTS | ops.OWN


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
    observed = observed_precision(pairing.actual.devices | pairing.reference.devices)
    return ModelPair(
        actual, reference, pairing, EdgeJudge(precision, observed, call.seed), progress
    )


def _forward_pass(models: ModelPair) -> Forward:
    """A module that was paired wrongly fails, and so does what reads its result.

    That is its caller, or what lies further on if a tensor goes round the pair.
    """
    pairing = models.pairing
    while True:
        forward = Forward(models, pairing.parents, pairing.parents)
        forward.run()
        faulty = {check.owner for check in forward.checks if check.is_fault}
        doubted = {
            call
            for call in pairing.links.guessed & faulty
            if pairing.parents[call] in faulty or call in pairing.links.bypassed
        }
        outermost = [call for call in doubted if pairing.parents[call] not in doubted]
        if not (wrong := outermost or (pairing.links.guessed if forward.error else ())):
            return forward
        pairing.separate([call.module for call in wrong])


def _search(models: ModelPair) -> tuple[Finding, tuple[Value, Tensor] | None]:
    pairing, forward = models.pairing, _forward_pass(models)
    if pairing.is_identical:  # a fused fast path may give other values than the recorded ops
        forward.checks = [_as_shared(check) for check in forward.checks]
    compensation = compensate(models, forward.checks)
    first = find_guilty_ops(
        forward, [each for each in compensation.checks if each.owner not in compensation.wholes]
    )
    # Gradients flow from one decoded token to another, so such calls cannot be cut apart.
    joined = {edge.call for edge, link in pairing.links.edges.items() if link.axis is not None}
    boundaries = outside(pairing, compensation.wholes) - joined
    guilty = {
        next(call for call in pairing.lineage(each.check.owner) if call in boundaries)
        for each in first.culprits
    }
    backward = Backward(models, boundaries, boundaries - guilty)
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
    check, span = culprit.check, culprit.span
    edge, known = check.edge, check.finding.where
    steps = [span.only] if span.only else span.steps
    name = check.owner.module
    if (inner := _common_module(steps)) and _is_within(models, inner, name):
        name = inner
    file, line = _line(steps, _forward(models, name))
    where = Where(
        output=label(edge.path) if edge[:2] == (ROOT, "output") else None,
        ranges=known.ranges,
        module=name or None,
        op=span.only.op if span.only else None if steps else known.op,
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
    if steps and not span.only:
        facts["span"] = _span_facts(span, models.actual)
    if own := culprit.reference.only:
        facts["in_reference"] = _place(own)
    elif culprit.reference.steps:
        facts["reference_span"] = _span_facts(culprit.reference, models.reference)
    finding = replace(check.finding, where=where).with_facts(**facts)
    return finding.with_note("reference_shares_it") if check.is_shared else finding


def _line(
    steps: list[Source], forward: tuple[str | None, int | None]
) -> tuple[str | None, int | None]:
    """None of several lines stands for the rest, so that of the module's `forward` does."""
    lines = list(dict.fromkeys((each.file, each.line) for each in steps if each.file))
    is_among = len(lines) > 1 and any(file == forward[0] for file, _ in lines)
    return forward if is_among or not lines else lines[0]


def _place(source: Source) -> dict[str, Any]:
    return {"op": source.op, "file": source.file, "line": source.line}


def _span_facts(span: Span, model: Model) -> dict[str, Any]:
    return {
        "steps": list(map(_place, span.steps)),
        "ops": [*dict.fromkeys(each.op for each in span.steps if each.op not in _LAYOUT)],
        "setup": list(map(_place, span.setup)),
        "reads": model.weights_among(span.tables),
        "first": span.first and _place(span.first) | {"module": span.first.module},
    }


def _common_module(steps: list[Source]) -> str:
    levels = zip(*((each.module or "").split(".") for each in steps), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len({*names}) == 1, levels))


def _is_within(models: ModelPair, inner: str, outer: str) -> bool:
    """Whether an op's module, which was not judged alone, is the better name for the place.

    It is not if it only wraps the one that the reference has.
    """
    pairing = models.pairing
    is_paired = any(call.module == inner for call in pairing.parents)
    has_parts = any(call.module == outer for call in pairing.unpaired(pairing.reference).values())
    is_known = inner.startswith(f"{outer}.") and (
        has_parts or inner in models.reference.names.modules
    )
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
