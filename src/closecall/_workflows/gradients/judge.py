"""Check each order in turn, and ask whether the CPU shares a failure."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..._analysis.pipeline import failure_finding
from ..._core.budget import require
from ..._core.errors import InputError, describe
from ..._core.finding import Finding, Note, combine
from ..._core.formats import dtype_name
from ..._core.progress import Progress
from ..._core.thresholds import LOW_RESOLUTION
from ..._precision import PrecisionSpec
from ..._program.capture.isolation import Call, isolated
from ..._program.settings import observed_precision
from .binding import BoundFunction
from .check import CheckResult, DerivativeCheck
from .orders import derivative_orders
from .space import RandomDirections

# Budget: for each element, as measured: the tables of differences at many steps, in float64.
_INPUT_BYTES, _OUTPUT_BYTES = 300, 700


def judge_gradients(call: Call, modes: tuple[str, ...], precision: PrecisionSpec) -> Finding:
    bound = BoundFunction(call)
    devices = {spec.device for spec in bound.inputs}
    contract = precision.settle(observed_precision(devices))
    for kind in {device.type for device in devices}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            narrow = dtype_name(torch.get_autocast_dtype(kind))
            contract = replace(contract, intermediates=narrow)  # the caller has declared it
    try:
        # The autograd engine must not be left without a graph by the caller's inference mode.
        with torch.inference_mode(False), isolated(call, keep_weights=True):
            directions, outcomes = RandomDirections(call.seed), []
            for order in derivative_orders(bound, modes, directions):
                need = _INPUT_BYTES * order.inputs.size + _OUTPUT_BYTES * order.outputs.size
                require(need, "checking these gradients")
                with Progress("checking the gradients"):
                    outcomes.append(
                        DerivativeCheck(order, order.point, contract, directions).outcome()
                    )
                if not outcomes[-1].finding.passes:
                    break
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - the caller's test must not die of our fault
        return failure_finding(error).under(contract)
    checked = list(modes[: len(outcomes)])
    finding = _of_all_orders(outcomes).under(contract).with_facts(modes=checked)
    if not finding.passes and any(device.type != "cpu" for device in devices):
        finding = _beside_the_cpu(call, modes, precision, finding)
    return replace(finding, notes=(*_notes(finding, bound), *finding.notes))


def _of_all_orders(outcomes: list[CheckResult]) -> Finding:
    findings = [replace(each.finding, resolution=each.resolution) for each in outcomes]
    finding = combine(findings[::-1])  # of several passes, the highest order's
    if finding.passes and (nondet_tol := max(each.nondet_tol or 0 for each in outcomes)):
        facts, resolution = {"nondet_tol": nondet_tol}, finding.resolution
        unordered = Finding("rounding", "nondeterministic", "unordered_gradient", facts, firm=True)
        return replace(unordered, resolution=resolution)
    return finding


def _notes(finding: Finding, bound: BoundFunction) -> Iterator[Note]:
    resolution = finding.resolution
    if "nudged" in finding.facts:
        yield Note("found_nearby", {})
    elif finding.kind == "precision-loss" and resolution and resolution < LOW_RESOLUTION:
        yield Note("formula_holds", {"resolution": resolution})
    if finding.passes and bound.unchecked_outputs:
        yield Note("outputs_left_out", {"names": bound.unchecked_outputs})
    if finding.passes and (amount := bound.unchecked_parameters):
        yield Note("parameters_left_out", {"amount": amount})


def _beside_the_cpu(
    call: Call, modes: tuple[str, ...], precision: PrecisionSpec, finding: Finding
) -> Finding:
    try:
        there = judge_gradients(call.on_cpu(), modes, precision)
    except Exception as error:  # noqa: BLE001 - a device's own kernel may refuse in any way
        reason = describe(error.__cause__ or error)
        return finding.with_note("not_on_cpu", reason=reason).with_facts(cpu_shares=None)
    shares = (there.kind, there.cause) == (finding.kind, finding.cause)
    kind = ", ".join(filter(None, (there.kind, there.cause)))
    return finding.with_note("on_cpu", kind=kind, shares=shares).with_facts(cpu_shares=shares)
