"""A sample's backward pass, for one fixed incoming gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...._program.capture.isolation import Call, isolated


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)


@dataclass(frozen=True)
class Backward:
    incoming: dict[int, Tensor]  # for each output that has a gradient, by its position

    @classmethod
    def of(cls, forward: Call) -> "Backward":
        """Of one sign, so that the sums of a backward pass grow as they do in the forward."""
        with isolated(forward) as (args, _):
            outputs = enumerate(as_tuple(forward.function(*args)))
            return cls({i: _drawn(output) for i, output in outputs if output.requires_grad})

    def pull(
        self, args: Sequence[Tensor], outputs: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        variables = [each for each in args if each.requires_grad]
        chosen = [outputs[position] for position in self.incoming]
        return torch.autograd.grad(chosen, variables, incoming, materialize_grads=True)

    def reference(self, forward: Call) -> Call:
        """From the forward's arguments and the incoming gradients to the gradients."""
        count = len(forward.args)

        def function(*given: Tensor) -> tuple[Tensor, ...]:
            outputs = as_tuple(forward.function(*given[:count]))
            return self.pull(given[:count], outputs, given[count:])

        return replace(forward, function=function, args=(*forward.args, *self.incoming.values()))


def _drawn(like: Tensor) -> Tensor:
    wide = torch.complex128 if like.is_complex() else torch.float64
    return (torch.rand(like.shape, dtype=wide) + 0.5).to(like.dtype)
