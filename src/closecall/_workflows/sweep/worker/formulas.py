"""A backward pass is judged against PyTorch's own. Is that, or the back end's, the derivative?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...._core.errors import InputError
from ...._core.finding import Finding
from ...._program import compat
from ...._program.capture.isolation import Call
from ...gradients.judge import judge_gradients
from .backward import Backward
from .device import SystemUnderTest
from .samples import OpSample

# A wrong formula shows in OpInfo's small samples, and the checker runs a function 100 times.
_MAX_ELEMENTS = 2000


def checked(
    finding: Finding, sample: OpSample, backward: Backward, under_test: SystemUnderTest
) -> Finding:
    """`finding` is the judge's, on the gradients that the back end gave."""
    sample = sample.for_differences
    forward = sample.call()
    if sum(each.numel() for each in forward.args) > _MAX_ELEMENTS:
        return finding
    if finding.passes:  # it does as PyTorch does, so a wrong formula there is wrong here
        formula = _derivative(forward, under_test)
        return formula if formula is not None and formula.kind == "bug" else finding
    if finding.kind != "bug":
        return finding
    call = forward if under_test.is_plain_cpu else _opaque(sample, backward, under_test)
    if (own := _derivative(call, under_test)) is None:
        return finding
    if own.kind == "ill-posed" and own.cause in ("kink", "non-finite"):
        return own  # where there is no derivative, back ends may differ
    formula = _derivative(forward, under_test)
    return own if own.passes and formula is not None and formula.kind == "bug" else finding


def _derivative(call: Call, under_test: SystemUnderTest) -> Finding | None:
    try:
        return judge_gradients(call, ("reverse",), under_test.precision)
    except InputError:
        return None


def _opaque(sample: OpSample, backward: Backward, under_test: SystemUnderTest) -> Call:
    """The back end as one autograd Function on the CPU, with both passes run through it."""
    forward = sample.call()

    def at(given: Sequence[Tensor]) -> OpSample:
        pairs = zip(given, forward.args, strict=True)
        return sample.on([x.detach().requires_grad_(like.requires_grad) for x, like in pairs])

    class Through(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *given: Tensor) -> tuple[Tensor, ...]:
            context.save_for_backward(*given)
            with compat.no_dispatch_modes():
                outputs = under_test.run(at(given))
            return tuple(outputs[position] for position in backward.incoming)

        @staticmethod
        def backward(context: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
            pulled = Backward(dict(zip(backward.incoming, incoming, strict=True)))
            with compat.no_dispatch_modes(), torch.enable_grad():
                found = iter(under_test.run(at(context.saved_tensors), pulled))
            return tuple(next(found) if each.requires_grad else None for each in forward.args)

    return replace(forward, function=Through.apply)
