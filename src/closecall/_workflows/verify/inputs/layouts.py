"""The same values, laid out otherwise in memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .recipe import Shape

EXPANDED = "expanded"
# Budget: the elements after a tensor's end. A tile that is not masked then reads and writes
# these, where it can be seen, and not the heap.
_GUARD = 2**12
# Calibrated: far from most data, and within every format's range.
_FILLER = 77.0


class Arrangement(NamedTuple):
    order: Sequence[int]  # of the dimensions in memory, the outermost first
    pitch: int = 0  # unused elements after each innermost run
    step: int = 1
    offset: int = 0
    expanded: Sequence[int] = ()


def own_arrangement(example: Tensor) -> Arrangement:
    """A kernel may need its example's order, such as a column-major weight."""
    dims = range(example.ndim)
    expanded = [dim for dim in dims if example.stride(dim) == 0 and example.shape[dim] > 1]
    kept = [dim for dim in dims if dim not in expanded and example.shape[dim] > 1]
    ordered = iter(sorted(kept, key=example.stride().__getitem__, reverse=True))
    return Arrangement([next(ordered) if dim in kept else dim for dim in dims], expanded=expanded)


def _swapped(own: Arrangement, first: int, second: int) -> Arrangement:
    order = list(own.order)
    order[first], order[second] = order[second], order[first]
    return own._replace(order=order)


# Derived: each with the fewest dimensions that it needs.
LAYOUTS: dict[str, tuple[int, Callable[[Arrangement], Arrangement]]] = {
    "transposed": (2, lambda own: _swapped(own, -1, -2)),
    "a slice of wider rows": (2, lambda own: own._replace(pitch=16)),
    "every second element": (1, lambda own: own._replace(step=2)),
    "at an offset": (0, lambda own: own._replace(offset=1)),
    EXPANDED: (1, lambda own: own._replace(expanded=[*own.expanded, 0])),
    "channels-last": (3, lambda own: own._replace(order=[0, *range(2, len(own.order)), 1])),
    "with outer dimensions swapped": (3, lambda own: _swapped(own, -2, -3)),
    "a slice of a middle dimension": (3, lambda own: own._replace(pitch=-3)),
    "contiguous": (2, lambda own: Arrangement(range(len(own.order)))),
}


def layouts_for(example: Tensor) -> list[str]:
    own = own_arrangement(example)
    fitting = (name for name, (ndim, _) in LAYOUTS.items() if example.ndim >= ndim)
    strides = {_strides(example.shape, own)[0]: ""}
    for name in fitting:
        strides.setdefault(_strides(example.shape, LAYOUTS[name][1](own))[0], name)
    return [*filter(None, strides.values()), "at an offset"]


def _strides(shape: Shape, how: Arrangement) -> tuple[Shape, int]:
    """Also the elements that it would span, were nothing expanded."""
    strides, span = [0] * len(shape), how.step
    for depth, dim in enumerate(reversed(how.order)):
        gap = how.pitch if depth == 0 and how.pitch > 0 else -how.pitch * (depth == 1)
        if dim not in how.expanded:
            strides[dim], span = span, span * (max(shape[dim], 1) + max(gap, 0))
    return tuple(strides), max(span, math.prod(shape))


def arranged(values: Tensor, example: Tensor, layout: str | None) -> Tensor:
    """With the example's dtype, device and need of a gradient."""
    how = own_arrangement(example)
    how = LAYOUTS[layout][1](how) if layout else how
    strides, span = _strides(values.shape, how)
    filler = _FILLER if example.is_floating_point() else 0  # an index that is always in range
    memory = torch.full((how.offset + span + _GUARD,), filler).to(example.dtype)
    once = tuple(slice(1 if dim in how.expanded else None) for dim in range(values.ndim))
    memory.as_strided(values.shape, strides, how.offset)[once].copy_(values[once])
    tensor = memory.to(example.device).as_strided(values.shape, strides, how.offset)
    return tensor.detach().requires_grad_(example.requires_grad)
