"""Let each sample pick another of several equal values."""

from typing import Any

import torch
from torch import Tensor

from ..._program.execute import Results, run
from ..._program.ir import Node

# Far under one float32 ulp, and far over one of float64.
_NUDGE = 2.0**-40


def break_ties(
    node: Node, args: tuple[Any, ...], kwargs: dict[str, Any], results: Results, salt: int
) -> Results:
    """The same values, with the indices that the op gives once no two inputs are equal."""
    x = args[0]
    if all(each.is_floating_point() for each in results) or len(node.inputs) == 2 == len(args):
        return results
    jitter = torch.rand(x.shape, generator=torch.Generator().manual_seed(abs(salt)))
    if x.is_floating_point():
        nudged = x * (1 + _NUDGE * jitter) + jitter * torch.finfo(x.dtype).tiny
    else:
        nudged = x + jitter / 2
    picked = run(node, (nudged, *args[1:]), kwargs)
    return [other if _is_index(other) else own for own, other in zip(results, picked, strict=True)]


def _is_index(result: Tensor) -> bool:
    return not result.is_floating_point()
