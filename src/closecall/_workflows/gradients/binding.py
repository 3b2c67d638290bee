"""The user's callable as a function from its variables to its differentiable outputs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core.errors import InputError
from ..._core.tree import Path, flatten, label
from ..._program import compat
from ..._program.capture.isolation import Call, Copier, held_by, seed_generators
from ..._program.tensors import is_float
from .space import ShapeChanged, TensorSpec

# Budget: a view keeps its offset and what lies around it, unless that is many times its own size.
_MAX_SURROUNDINGS = 8


class BoundFunction:
    """Each call starts from the same generators, buffers and other arguments."""

    def __init__(self, call: Call) -> None:
        self.call = call
        owner = getattr(call.function, "__self__", call.function)  # as in `model.forward`
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        leaves = flatten(dict(enumerate(call.args)) | call.kwargs)
        named: list[tuple[Any, Any]] = [(label(path), leaf) for path, leaf in leaves.items()]
        named += self._module.named_parameters() if self._module is not None else []
        # A tensor that is passed twice is one variable, under its first name.
        self._variables: dict[int, tuple[Any, Tensor]] = {}
        for name, leaf in named:
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                self._variables.setdefault(id(leaf), (name, _usable(name, leaf)))
        if not self._variables:
            raise InputError(
                "nothing requires grad: call requires_grad_() on the arguments to check,"
                " or pass a Module whose parameters do"
            )
        self.start = [_stored(tensor).detach() for _, tensor in self._variables.values()]
        self.inputs = [
            replace(TensorSpec.of(name, start), is_parameter=isinstance(given, torch.nn.Parameter))
            for (name, given), start in zip(self._variables.values(), self.start, strict=True)
        ]
        self._paths: list[Path] = []
        self.unchecked_outputs: list[int | str | None] = []

    def find_outputs(self) -> list[TensorSpec]:
        """Float outputs that are marked as not differentiable are left out, unless all are."""
        results = self._run([tensor.clone().requires_grad_() for tensor in self.start])
        floats = {p: y for p, y in results.items() if is_float(y)}
        if not floats:
            raise InputError("the function returned no floating-point tensor to differentiate")
        chosen = {path: y for path, y in floats.items() if y.requires_grad} or floats
        self._paths = list(chosen)
        self.unchecked_outputs = [label(path) for path in floats if path not in chosen]
        return [TensorSpec.of(label(path) or 0, y) for path, y in chosen.items()]

    @property
    def unchecked_parameters(self) -> int:
        """Those of modules that the function only closes over."""
        modules = (m for m in held_by([self.call.function]) if isinstance(m, torch.nn.Module))
        found = {id(p) for module in modules for p in module.parameters() if p.requires_grad}
        return len(found - set(self._variables))

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        results = self._run(tensors)
        if not all(path in results for path in self._paths):
            raise ShapeChanged
        return [dense(results[path]) for path in self._paths]

    def _run(self, tensors: Sequence[Tensor]) -> dict[Path, Tensor]:
        pairs = zip(self._variables.items(), tensors, strict=True)
        given = {key: _laid_out_like(original, tensor) for (key, (_, original)), tensor in pairs}
        copier, function = Copier(given), self.call.function
        module: Any = self._module
        with compat.no_dispatch_modes(), compat.no_transforms():
            args, kwargs = copier.copy((self.call.args, self.call.kwargs))
            state = copier.copy(dict(module.named_buffers())) if module is not None else {}
            seed_generators(self.call.seed)
        if module is not None:
            state |= {name: given[id(p)] for name, p in module.named_parameters() if id(p) in given}
        with compat.with_state(module, state) if state else nullcontext():
            returned = function(*args, **kwargs)
        return {path: y for path, y in flatten(returned).items() if isinstance(y, Tensor)}


def dense(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        return tensor
    # The pattern that to_sparse() gives moves with the values, so it must not mask the gradient.
    is_converted = tensor.grad_fn is not None and "ToSparse" in tensor.grad_fn.name()
    return tensor.to_dense(masked_grad=not is_converted)


def _usable(name: Any, tensor: Tensor) -> Tensor:
    if isinstance(tensor, torch.nn.UninitializedParameter):
        raise InputError("a lazy module has no weights yet; run it once first")
    if tensor.is_meta or tensor.is_nested or tensor.itemsize == 1:
        kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else "float8"
        raise InputError(f"input {name!r} is a {kind} tensor, whose gradient cannot be checked")
    return tensor


def _stored(tensor: Tensor) -> Tensor:
    """The numbers that can vary: of a sparse tensor, those that it stores."""
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()).values()


def _laid_out_like(original: Tensor, values: Tensor) -> Tensor:
    """A copy, which in-place ops may write to, with the strides or the pattern of `original`."""
    if original.is_sparse:
        indices = original.detach().coalesce().indices()
        return torch.sparse_coo_tensor(
            indices, values, original.shape, is_coalesced=True, check_invariants=False
        )
    if original.layout != torch.strided:
        by_rows = original.layout in (torch.sparse_csr, torch.sparse_bsr)
        names = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
        starts, others = (getattr(original.detach(), name)() for name in names)
        return torch.sparse_compressed_tensor(
            starts, others, values, original.shape, layout=original.layout, check_invariants=False
        )
    if original.is_conj():
        return _laid_out_like(original.conj(), values.conj()).conj()
    if (offset := original.storage_offset()) and not _may_overlap(original):
        count = original.untyped_storage().nbytes() // original.itemsize
        if count <= _MAX_SURROUNDINGS * original.numel():
            memory = values.new_empty(count).copy_(original.detach().as_strided([count], [1], 0))
            return memory.as_strided(original.shape, original.stride(), offset).copy_(values)
    if original.is_contiguous() or _may_overlap(original):
        return values.clone(memory_format=torch.contiguous_format)
    return values.new_empty_strided(original.shape, original.stride()).copy_(values)


def _may_overlap(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
