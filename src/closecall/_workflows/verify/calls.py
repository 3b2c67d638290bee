"""What may surround a kernel's call: other calls, dirty memory, and a backward pass."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..._core.tree import Path, StructureMismatch, align, flatten, instances, label
from ..._program import compat
from ..._program.backward import vjp
from ..._program.capture.isolation import Call, Copier, seed_generators
from ..._program.execute import memory_filled
from .inputs.layouts import arranged

Function = Callable[..., Any]

TWICE, SAME_STORAGE = "called twice", "after other values in the same storage"
KEPT, AFTER_VALUES = "read after a later call", "after other values"
AFTER_LARGER, AFTER_SMALLER = "after a larger shape", "after a smaller shape"
INCOMING = "the incoming gradient"  # its name in a recipe
GRADIENT = "gradient of "


def with_history(kernel: Function, history: str, other: Call) -> Function:
    """The kernel is also called with `other`'s arguments."""

    def on_other() -> None:
        args, kwargs = Copier().copy((other.args, other.kwargs))
        kernel(*args, **kwargs)
        seed_generators(other.seed)

    def refill(tensors: list[Tensor], values: list[Tensor]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            if 0 not in tensor.stride():
                tensor.detach().copy_(value.detach())

    def called(*args: Any, **kwargs: Any) -> Any:
        if history == SAME_STORAGE:
            tensors = instances((args, kwargs), Tensor)
            own = [each.detach().clone() for each in tensors]
            refill(tensors, other.tensors)
            kernel(*args, **kwargs)
            refill(tensors, own)
            seed_generators(other.seed)
        elif history != KEPT:
            on_other()
        result = kernel(*args, **kwargs)
        if history == KEPT:
            on_other()
        return result

    return called


def with_dirty_memory(kernel: Function) -> Function:
    """torch.empty then holds NaN, from C++ too."""

    def called(*args: Any, **kwargs: Any) -> Any:
        with memory_filled():
            return kernel(*args, **kwargs)

    return called


def with_gradients(
    function: Function,
    call: Call,
    paths: list[Path],
    weights: Mapping[str, Tensor],
    layout: str | None,
) -> Function:
    """It gives its outputs, which the reference has at `paths`, and then the gradients."""

    def called(*args: Any, **kwargs: Any) -> Any:
        named = call.named_tensors(args, kwargs)
        wanted = {name: x for name, x in named.items() if x.requires_grad} | dict(weights)
        with torch.enable_grad():
            outputs = flatten(function(*args, **kwargs))
        with suppress(StructureMismatch):
            outputs = dict(zip(paths, align(outputs, paths), strict=True))
        ends = list(outputs.values())
        reached = {i: y for i, y in enumerate(ends) if getattr(y, "requires_grad", False)}
        if not reached:
            raise RuntimeError("no output requires grad, so there is no backward pass")
        incoming = {i: _incoming(y, call.seed + i, layout) for i, y in reached.items()}
        gradients = vjp(ends, incoming, list(wanted.values()))
        results = {label(path) or 0: output for path, output in outputs.items()}
        return results | {GRADIENT + n: g for n, g in zip(wanted, gradients, strict=True)}

    return called


def _incoming(output: Tensor, seed: int, layout: str | None) -> Tensor:
    """Made out of the recorder's sight, since it is given and has no rounding error."""
    with compat.no_modes():
        # Not the seed itself: the example may have been drawn with it, and so be the same tensor.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{INCOMING} {seed}".encode()))
        values = torch.randn(output.shape, generator=generator, device="cpu")
        like = torch.empty(output.shape, dtype=output.dtype, device=output.device)
        return arranged(values, like, layout if output.ndim > 1 else None)
