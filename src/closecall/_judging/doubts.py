"""Reasons why the replay may not stand for the reference, or the test may decide nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from .._errors import InputError
from .._patterns.difference import Difference
from .._precision import Precision
from .._rounding.envelope import Effort, envelopes
from .._rounding.noise import finite
from .._rounding.rules import is_primitive, rule_for
from .._tape.execute import evaluate, evaluate_as_recorded, widen
from .._tape.independent import independent_kernel
from .._tape.isolation import Call
from .._tape.lower import lower
from .._tape.program import Program
from .._tape.record import Tape
from .._tape.settings import replaying
from .._verdict import Finding

# A rerun of the recorded ops that has this share of the reference's error has its cause too.
_SAME_ERROR = 0.3
# Another seed changes a random result by its own size, and reordered sums by far less than this.
_RANDOM_CHANGE = 0.01
# A thousand roundings of 0.29 ulp give about this many.
_SHARED_LOSS_EPS = 10


def _distance(first: Tensor, second: Tensor) -> float:
    first, second = (widen(each).to(torch.complex128) for each in (first, second))
    return float(finite(first - second).norm()) + float(
        (first.isfinite() != second.isfinite()).sum()
    )


def is_faithful(tape: Tape, lowered: Program, index: int) -> bool:
    """The reference's own output is off. Do the ops on the tape account for that?"""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            rerun = evaluate_as_recorded(Program([tape.program.outputs[index]]))[0]
    except Exception:  # noqa: BLE001 - whatever stops the rerun leaves the tape unconfirmed
        return False
    with replaying():
        exact = evaluate(Program([lowered.outputs[index]]))[0]
        error = _distance(tape.outputs[index], exact)
        return rerun.shape == exact.shape and _distance(rerun, exact) >= _SAME_ERROR * error


def is_random(reference: Call, tape: Tape) -> bool:
    try:
        other, _ = replace(reference, seed=reference.seed + 1).run("the reference")
    except InputError:
        return False
    return len(other) != len(tape.outputs) or any(
        a.shape != b.shape or _distance(a, b) > _RANDOM_CHANGE * _distance(a, torch.zeros(()))
        for a, b in zip(tape.outputs, other.values(), strict=True)
    )


def has_close_decision(tape: Tape, contract: Precision, seed: int) -> bool:
    """Whether rounding could have changed a branch or a shape, which the tape holds fixed."""
    if not tape.decisions:
        return False
    with replaying():
        program = lower(Program([value for value, _ in tape.decisions]), is_primitive)
        found = envelopes(program, contract, Effort(8, scouts=True), seed)
    return any(
        each.sigma.any() or (not taken.is_floating_point() and not each.exact.equal(taken.cpu()))
        for each, (_, taken) in zip(found, tape.decisions, strict=True)
        if not each.exact.is_floating_point()
    )


def differs_by_phases(program: Program, difference: Difference) -> bool:
    """Whether the output is right but for the sign of whole singular vectors or eigenvectors."""
    actual, expected = torch.from_numpy(difference.actual), torch.from_numpy(difference.expected)
    if actual.ndim < 2 or not any(node.recorded for node in program.nodes):
        return False
    allowed = torch.from_numpy(difference.limit * difference.sigma)
    turned = (actual * (actual.conj() * expected).sum(dim, True).sgn() for dim in (-1, -2))
    return any(((each - expected).abs() <= allowed).all() for each in turned)


def shared_loss(own: Tensor, difference: Difference) -> Finding | None:
    """PyTorch's 16-bit kernel makes the same small error, and its float64 twin does not."""
    format, expected = difference.format, torch.from_numpy(difference.expected)
    if format is None or not format.is_half:
        return None
    actual = torch.from_numpy(difference.actual)
    error = _distance(actual, expected)
    is_small = error <= _SHARED_LOSS_EPS * format.eps * _distance(expected, torch.zeros(()))
    if not is_small or _distance(actual, own) > _SAME_ERROR * error:
        return None
    return Finding("precision-loss", format.name, "loss_shared", {"format": format.name})


def fallback_ops(program: Program) -> list[str]:
    return sorted({node.name for node in program.nodes if rule_for(node).is_fallback})


def self_checked_ops(program: Program) -> list[str]:
    """Float64 ops that are replayed by PyTorch's own kernel, and are more than plain arithmetic."""
    wide = (torch.float64, torch.complex128)
    nodes = (n for n in program.nodes if any(value.dtype in wide for value in n.results))
    plain = ("add", "sub", "rsub", "mul", "div", "reciprocal", "pow", "rsqrt", "_to_copy", "arange")
    computed = (n for n in nodes if not rule_for(n).is_exact and not n.name.startswith("closecall"))
    return sorted({n.name for n in computed if n.name not in plain and not independent_kernel(n)})
