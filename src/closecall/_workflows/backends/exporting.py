"""What ahead-of-time compilers share: they want a Module from tensors to tensors."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.tree import flatten
from ..._program import compat
from ..._program.capture.isolation import held_by

Runner = Callable[..., Sequence[Tensor]]
Builder = Callable[[torch.export.ExportedProgram], Runner]


class _Flat(torch.nn.Module):
    """Arguments that are not tensors are fixed, and results that are not are dropped."""

    def __init__(self, function: Callable[..., Any], leaves: list[Any], nesting: Any) -> None:
        super().__init__()
        self.training = False
        # Registered, so that their parameters are exported as weights.
        held = [each for each in held_by([function]) if isinstance(each, torch.nn.Module)]
        self.held = torch.nn.ModuleList(held)

        def call(tensors: Iterator[Tensor]) -> Any:
            filled = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = compat.tree_unflatten(filled, nesting)
            return function(*args, **kwargs)

        self.call = call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = flatten(self.call(iter(tensors))).values()
        return tuple(each for each in results if isinstance(each, Tensor))


def exported(function: Callable[..., Any], build: Builder) -> Callable[..., Any]:
    """Compiles when it is first called with these shapes. It gives a tensor, or a flat tuple."""
    runners: dict[str, Runner] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        leaves, nesting = compat.tree_flatten((args, kwargs))
        # Copies, since export takes two arguments that share memory for one.
        tensors = [_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        key = repr([nesting, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)])
        if key not in runners:
            with _quiet(), torch.no_grad():
                flat = _Flat(function, leaves, nesting)
                runners[key] = build(torch.export.export(flat, tuple(tensors), strict=False))
        results = tuple(runners[key](*tensors))
        return results[0] if len(results) == 1 else results

    return run


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Exporters print whole graphs and warn about their own code, once for each part."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
