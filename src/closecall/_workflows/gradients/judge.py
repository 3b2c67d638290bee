"""Check each order in turn, and ask whether the CPU shares a failure."""

from dataclasses import replace
from typing import Any

import torch

from ..._core.budget import require
from ..._core.errors import InputError, describe
from ..._core.progress import Progress
from ..._precision import PrecisionSpec
from ..._program.capture.isolation import Call, isolated
from ..._program.settings import observed_precision
from ..._verdict import Finding, Verdict
from ..judge import obstacle
from .binding import BoundFunction
from .check import CheckResult, DerivativeCheck
from .orders import derivative_orders
from .probes import BLUNT_RESOLUTION
from .space import RandomDirections

# For each element, as measured: the tables of differences at many steps, in float64.
_INPUT_BYTES, _OUTPUT_BYTES = 300, 700


def judge_gradients(call: Call, modes: tuple[str, ...], precision: PrecisionSpec) -> Verdict:
    bound = BoundFunction(call)
    devices = {spec.device for spec in bound.inputs}
    contract = precision.settle(observed_precision(devices))
    for kind in {device.type for device in devices}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            narrow = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
            contract = replace(contract, intermediates=narrow)  # the caller has declared it
    try:
        # The autograd engine must not be left without a graph by the caller's inference mode.
        with torch.inference_mode(False), isolated(call, keep_weights=True):
            draws, outcomes = RandomDirections(call.seed), []
            for order in derivative_orders(bound, modes, draws):
                need = _INPUT_BYTES * order.inputs.size + _OUTPUT_BYTES * order.outputs.size
                require(need, "checking these gradients")
                with Progress("checking the gradients"):
                    outcomes.append(DerivativeCheck(order, order.point, contract, draws).outcome())
                if outcomes[-1].finding.kind != "rounding":
                    break
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - the caller's test must not die of our fault
        return obstacle(error).verdict(str(contract))
    finding, resolution = _together(outcomes)
    evidence: dict[str, Any] = {"modes": list(modes[: len(outcomes)]), "notes": []}
    if "nudged" in finding.facts:
        evidence["notes"].append({"finding": "found_nearby"})
    elif finding.kind == "precision-loss" and resolution and resolution < BLUNT_RESOLUTION:
        evidence["notes"].append({"finding": "formula_holds", "resolution": resolution})
    if finding.kind == "rounding" and bound.unchecked_outputs:
        evidence["notes"].append({"finding": "outputs_left_out", "names": bound.unchecked_outputs})
    if finding.kind == "rounding" and (amount := bound.unchecked_parameters):
        evidence["notes"].append({"finding": "parameters_left_out", "amount": amount})
    verdict = finding.verdict(str(contract), evidence, resolution)
    if not verdict and any(device.type != "cpu" for device in devices):
        note = _on_the_cpu(call, modes, precision, verdict)
        verdict.evidence["notes"].append(note)
        verdict.evidence["cpu_shares"] = note.get("shares")
    return verdict


def _together(outcomes: list[CheckResult]) -> tuple[Finding, float | None]:
    finding = outcomes[-1].finding
    if finding.kind != "rounding":
        return finding, outcomes[-1].resolution
    resolution = max((each.resolution for each in outcomes if each.resolution), default=None)
    if nondet_tol := max(each.nondet_tol or 0 for each in outcomes):
        facts = {"nondet_tol": nondet_tol}
        finding = Finding("rounding", "nondeterministic", "unordered_gradient", facts, firm=True)
    return finding, resolution


def _on_the_cpu(
    call: Call, modes: tuple[str, ...], precision: PrecisionSpec, verdict: Verdict
) -> dict[str, Any]:
    try:
        there = judge_gradients(call.on_cpu(), modes, precision)
    except Exception as error:  # noqa: BLE001 - a device's own kernel may refuse in any way
        return {"finding": "not_on_cpu", "reason": describe(error.__cause__ or error)}
    shares = (there.kind, there.cause) == (verdict.kind, verdict.cause)
    kind = ", ".join(filter(None, (there.kind, there.cause)))
    return {"finding": "on_cpu", "kind": kind, "shares": shares}
