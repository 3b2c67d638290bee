"""The parameters that both sides hold, so that they can be changed on both alike."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...._program.capture.isolation import held_by, is_plain
from ...._program.tensors import is_float


class Weights:
    def __init__(self, kernel: Any, reference: Any, taken: set[str]) -> None:
        """`taken` are the arguments' names."""
        own, due = _held(kernel), _held(reference)
        self.pairs: dict[str, tuple[Tensor, Tensor]] = {}  # the reference's, and the kernel's
        for by_name in (True, False):
            for name, tensor in list(due.items()):
                fits = (n for n, x in own.items() if _is_twin(x, tensor, n == name or not by_name))
                if (twin := next(fits, None)) is not None:
                    key = f"self.{name}" if name in taken else name
                    self.pairs[key] = due.pop(name), own.pop(twin)
        # A buffer that is no constant is a table, which a kernel may well work out for itself.
        self.pairs = {name: pair for name, pair in self.pairs.items() if _may_vary(pair[0])}
        self.unpaired = [name for name, x in due.items() if isinstance(x, torch.nn.Parameter)]
        # These may have been made from the others, as a packed or a folded weight is.
        self.kernels_own = list(own)

    @contextmanager
    def set_to(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in values.items():
                due, own = self.pairs[name]
                for tensor in (due, own):
                    stack.callback(_assign, tensor, tensor.detach().clone())
                    _assign(tensor, value.to(due.dtype).to(own.dtype))
            yield

    def differentiated(self, side: int) -> dict[str, Tensor]:
        """Side 0 is the reference."""
        pairs = self.pairs.items()
        return {name: pair[side] for name, pair in pairs if all(x.requires_grad for x in pair)}


def _held(function: Any) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    modules = (each for each in held_by([function]) if isinstance(each, torch.nn.Module))
    for number, root in enumerate(modules):
        for prefix, module in root.named_modules(prefix=str(number or "")):
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            for name, tensor in (*own, *vars(module).items()):
                if is_float(tensor) and is_plain(tensor) and tensor.numel():
                    found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
    return dict(found.values())


def _is_twin(own: Tensor, due: Tensor, may_be: bool) -> bool:
    if own is due or not may_be or own.shape != due.shape:
        return own is due
    return own.detach().cpu().equal(due.detach().cpu().to(own.dtype))


def _may_vary(tensor: Tensor) -> bool:
    if tensor.is_inference() or 0 in tensor.stride():
        return False
    is_constant = bool((tensor == tensor.flatten()[0]).all())
    return isinstance(tensor, torch.nn.Parameter) or (is_constant and tensor.numel() > 1)


def _assign(tensor: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(value)
