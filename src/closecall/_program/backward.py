"""Backward passes: vector-Jacobian products, and one of them as a reference to be recorded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.tree import flatten, replaced
from .capture.isolation import Call

Cotangents = Mapping[int, Tensor]  # the gradient that is sent into each output, by its position
Ends = Sequence[tuple[Tensor, Tensor | None]]  # outputs with their cotangents; a number needs none


def connected(outputs: Sequence[Any], cotangents: Cotangents) -> Ends:
    """Without the outputs that autograd does not reach."""
    pairs = ((outputs[position], cotangent) for position, cotangent in cotangents.items())
    return [(y, each.to(y.device)) for y, each in pairs if getattr(y, "requires_grad", False)]


def vjp_or_none(ends: Ends, inputs: Sequence[Tensor], **keep: Any) -> Sequence[Tensor | None]:
    """None for an input that no output depends on. `keep` is for `torch.autograd.grad`."""
    if not ends:
        return [None] * len(inputs)
    outputs, cotangents = zip(*ends, strict=True)
    return torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True, **keep)


def vjp(
    outputs: Sequence[Any], cotangents: Cotangents, inputs: Sequence[Tensor], **keep: Any
) -> list[Tensor]:
    pairs = zip(vjp_or_none(connected(outputs, cotangents), inputs, **keep), inputs, strict=True)
    return [torch.zeros_like(like) if each is None else each for each, like in pairs]


def autograd_nodes(outputs: Sequence[Tensor]) -> list[Any]:
    """All that a backward pass from these could run."""
    seen: dict[Any, None] = {}
    pending = [each.grad_fn for each in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return list(seen)


def requiring_grad(args: Sequence[Tensor]) -> list[Tensor]:
    return [each for each in args if each.requires_grad]


def backward_of(
    forward: Call, cotangents: Cotangents, variables: Callable[[Any], Any] = requiring_grad
) -> Call:
    """From the forward's arguments and the cotangents to the gradients.

    `variables` picks the tensors to differentiate, given the arguments; the result is nested alike.
    """
    count = len(forward.args)

    def backward(*given: Tensor) -> Any:
        args, incoming = given[:count], dict(zip(cotangents, given[count:], strict=True))
        with torch.enable_grad():
            outputs = list(flatten(forward.function(*args)).values())
        wanted = flatten(tree := variables(args))
        gradients = vjp(outputs, incoming, list(wanted.values()))
        return replaced(tree, dict(zip(wanted, gradients, strict=True)))

    return replace(forward, function=backward, args=(*forward.args, *cotangents.values()))
