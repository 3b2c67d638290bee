"""A sample's backward pass, for one fixed incoming gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...._program.backward import requiring_grad, vjp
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
        cotangents = dict(zip(self.incoming, incoming, strict=True))
        return tuple(vjp(outputs, cotangents, requiring_grad(args)))


def _drawn(like: Tensor) -> Tensor:
    wide = torch.complex128 if like.is_complex() else torch.float64
    return (torch.rand(like.shape, dtype=wide) + 0.5).to(like.dtype)
