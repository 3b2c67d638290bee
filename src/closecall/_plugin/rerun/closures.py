"""gradcheck changes its inputs in place, so a function may ignore them and hold the same tensors.

That is how a module's parameters are usually checked: `gradcheck(lambda *_: model(x), params)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._core.tree import instances
from .patching import Function


def holds_its_inputs(function: Function, inputs: tuple[Any, ...]) -> bool:
    originals = {id(each) for each in inputs if _varies(each)}
    copies = [each.detach().requires_grad_().clone() if _varies(each) else each for each in inputs]
    with torch.enable_grad():
        pending = [output.grad_fn for output in instances(function(*copies), Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if id(getattr(node, "variable", None)) in originals:
            return True
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
    return False


def of_its_arguments(function: Function, inputs: tuple[Any, ...]) -> Function:
    """The same function, with a first derivative by its arguments."""
    held = [each for each in inputs if _varies(each)]

    @contextmanager
    def outputs_at(values: Any) -> Iterator[list[Tensor]]:
        before = [each.data for each in held]
        try:
            for each, value in zip(held, values, strict=True):
                each.data = value.detach().clone()
            with torch.enable_grad():
                yield [each for each in instances(function(*inputs), Tensor) if each.requires_grad]
        finally:
            for each, data in zip(held, before, strict=True):
                each.data = data

    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Tensor) -> tuple[Tensor, ...]:
            ctx.save_for_backward(*values)
            with outputs_at(values) as outputs:
                return tuple(each.detach().clone() for each in outputs)

        @staticmethod
        def backward(ctx: Any, *seeds: Tensor) -> Any:
            with outputs_at(ctx.saved_tensors) as outputs:
                return torch.autograd.grad(outputs, held, seeds, allow_unused=True)

    def through(*args: Any) -> Any:
        return Through.apply(  # type: ignore[no-untyped-call]
            *(arg for arg, each in zip(args, inputs, strict=True) if _varies(each))
        )

    return through


def _varies(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad
