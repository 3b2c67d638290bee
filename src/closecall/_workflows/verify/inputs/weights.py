"""The parameters that both sides hold, so that they can be changed on both alike."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...._program import compat
from ...._program.capture.isolation import held_by, is_plain
from ...._program.tensors import is_float


class Weights:
    def __init__(self, kernel: Any, reference: Any, taken: set[str]) -> None:
        """`taken` are the arguments' names."""
        own, due = held_tensors(kernel), held_tensors(reference)
        # The reference's tensor and the kernel's. Where only their values pair them, and several
        # have those values, which goes with which is unknown, and all of them change as one.
        self.twins: dict[str, list[Tensor]] = {}
        for name, tensor in list(due.items()):
            same = (n for n, x in own.items() if x is tensor or (n == name and _equals(x, tensor)))
            if (twin := next(same, None)) is not None:
                self.twins[name] = [due.pop(name), own.pop(twin)]
        for name, tensor in list(due.items()):
            if name in due and (twins := [n for n, x in own.items() if _equals(x, tensor)]):
                alike = [n for n, x in due.items() if x is tensor or _equals(x, tensor)]
                self.twins[name] = [*map(due.pop, alike), *map(own.pop, twins)]
        self.twins = {
            f"self.{name}" if name in taken else name: tensors
            for name, tensors in self.twins.items()
            if all(map(_may_be_written, tensors)) and _may_vary(tensors[0])
        }
        self.unpaired = [name for name, x in due.items() if isinstance(x, torch.nn.Parameter)]
        # These may have been made from the others, as a packed or a folded weight is.
        self.kernels_own = [name for name, x in own.items() if x.numel() > 1]

    @contextmanager
    def set_to(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in values.items():
                for tensor in self.twins[name]:
                    stack.callback(_assign, tensor, tensor.detach().clone())
                    _assign(tensor, value.to(self.twins[name][0].dtype).to(tensor.dtype))
            yield

    @contextmanager
    def versions_kept(self) -> Iterator[None]:
        """Each change must show in a tensor's version, by which a kernel may keep a copy. But the
        caller's graphs need the old version in the end.
        """
        with ExitStack() as stack:
            for tensor in (each for tensors in self.twins.values() for each in tensors):
                stack.callback(compat.set_version, tensor, compat.version(tensor))
            yield

    def differentiated(self, side: int) -> dict[str, Tensor]:
        """Side 0 is the reference."""
        pairs = ((name, each) for name, each in self.twins.items() if len(each) == 2)
        return {name: pair[side] for name, pair in pairs if all(x.requires_grad for x in pair)}


def held_tensors(function: Any) -> dict[str, Tensor]:
    named: list[tuple[str, Any]] = []
    held = held_by([function])
    for number, root in enumerate(each for each in held if isinstance(each, torch.nn.Module)):
        for prefix, module in root.named_modules(prefix=str(number or "")):
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            named += [(f"{prefix}.{n}".lstrip("."), x) for n, x in (*own, *vars(module).items())]
    bare = (each for each in held if isinstance(each, torch.nn.Parameter))
    named += [(f"parameter {list(each.shape)} #{n}", each) for n, each in enumerate(bare, 1)]
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        if is_float(tensor) and is_plain(tensor) and tensor.numel():
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def _equals(own: Tensor, due: Tensor) -> bool:
    return own.shape == due.shape and own.detach().cpu().equal(due.detach().cpu().to(own.dtype))


def _may_be_written(tensor: Tensor) -> bool:
    return not tensor.is_inference() and 0 not in tensor.stride()


def _may_vary(tensor: Tensor) -> bool:
    """A buffer that is no constant is a table, which a kernel may well work out for itself."""
    is_constant = bool((tensor == tensor.flatten()[0]).all())
    return isinstance(tensor, torch.nn.Parameter) or (is_constant and tensor.numel() > 1)


def _assign(tensor: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(value)
    torch.clear_autocast_cache()
