"""The tensors that a program starts from: their names, and their memory with its layout."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays.convert import Array, to_numpy
from ..._core.tree import flatten
from ..._program import compat
from ..._program.capture.isolation import Call, held_by
from ..._program.capture.memory import Layout
from ..._program.capture.trace import Trace
from ..._program.ir import Value
from ..cases.case import Identifiers, SavedInput

# What the body of the script's program refers to.
RESERVED = frozenset(
    {"torch", "aten", "device", "window", "written", "complex", "float", "list"}
    | {"float16", "bfloat16", "float32", "complex32", "complex64"}
)
# Vector loads are at most this many bytes wide, and a kernel may take another path off them.
_ALIGNMENT = 64


class ProgramInputs:
    """Every tensor among the arguments, and every other leaf that the program reads."""

    def __init__(self, trace: Trace | None, call: Call | None) -> None:
        self.records: dict[Value, SavedInput] = {}
        self.memories: dict[str, Array] = {}
        self._identifiers = Identifiers(RESERVED)
        self._by_tensor: dict[int, str] = {}
        if call:
            self._add_arguments(call, trace)
        weights = _weights(call) if call else {}
        for value in _in_order_of_use(trace) if trace else ():
            name, tensor = weights.get(_view_identity(_data(value)), (None, None))
            self._add(value, name, "weight" if name else str(value.role), tensor)
        for group in _overlapping(list(self.records)):
            self._store(group)
        self.call = self._described_call(call) if call else None

    def _described_call(self, call: Call) -> dict[str, Any]:
        return {
            "args": [self._described(each) for each in call.args],
            "kwargs": {str(key): self._described(each) for key, each in call.kwargs.items()},
            "seed": call.seed,
        }

    def _add_arguments(self, call: Call, trace: Trace | None) -> None:
        leaves = flatten((call.args, call.kwargs))
        tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
        values = trace.inputs if trace else [_leaf(each) for each in tensors.values()]
        for (path, tensor), value in zip(tensors.items(), values, strict=True):
            self._add(value, call.names[path], "argument", tensor)
            self._by_tensor[id(tensor)] = self.records[value].key

    def _add(self, value: Value, name: str | None, role: str, given: Tensor | None) -> None:
        if value in self.records:
            return
        key, data = self._identifiers.new(name or ("x" if role == "input" else role)), _data(value)
        self.records[value] = SavedInput(
            key,
            name,
            role,
            dtype=str(value.dtype).removeprefix("torch."),
            shape=value.shape,
            memory=key,
            requires_grad=given is not None and given.requires_grad,
            device=str(data.device),
        )

    def _store(self, group: list[Value]) -> None:
        first, key = _data(group[0]), self.records[group[0]].key
        if len(group) == 1 and _needs_only_values(first):
            self.memories[key] = to_numpy(first, key)
            return
        spans = [_span(_data(value)) for value in group]
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        start -= start % max(1, _ALIGNMENT // first.itemsize)
        key = key if len(group) == 1 else self._identifiers.new(f"{key}_memory")
        flat = Layout((stop - start,), (1,), start, first.dtype, conj=False, neg=False)
        self.memories[key] = to_numpy(flat.on(first.untyped_storage()), key)
        for value, span in zip(group, spans, strict=True):
            self.records[value] = dataclasses.replace(
                self.records[value],
                memory=key,
                strides=_data(value).stride(),
                offset=span.start - start,
                conjugate=_data(value).is_conj(),
            )

    def _described(self, item: Any) -> Any:
        """JSON's own values as they are, and anything else as an object with one key."""
        if isinstance(item, np.generic) and not isinstance(item, float):
            item = item.item()
        if isinstance(item, float):
            return float(item) if np.isfinite(item) else {"float": str(float(item))}
        if item is None or isinstance(item, int | str):
            return item
        if isinstance(item, Tensor) and id(item) in self._by_tensor:
            return {"input": self._by_tensor[id(item)]}
        if isinstance(item, complex):
            return {"complex": [self._described(item.real), self._described(item.imag)]}
        if isinstance(item, list | tuple):
            return {"list" if isinstance(item, list) else "tuple": list(map(self._described, item))}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, Mapping):
            return {"dict": [list(map(self._described, pair)) for pair in item.items()]}
        if isinstance(item, torch.dtype | torch.device):
            return {type(item).__name__: str(item).removeprefix("torch.")}
        return {"object": type(item).__qualname__}


def _leaf(tensor: Tensor) -> Value:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return Value.leaf(tensor.detach() if is_plain else tensor.detach().to_dense(), "input")


def _data(value: Value) -> Tensor:
    assert value.data is not None
    return value.data


def _in_order_of_use(trace: Trace) -> Iterator[Value]:
    used = (value for node in trace.program.nodes for value in node.inputs)
    return (value for value in (*used, *trace.program.outputs) if value.node is None)


def _weights(call: Call) -> dict[object, tuple[str, Tensor]]:
    found: dict[object, tuple[str, Tensor]] = {}
    for module in held_by([call.function, *flatten((call.args, call.kwargs)).values()]):
        if isinstance(module, torch.nn.Module):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                with suppress(RuntimeError):  # it has no storage of its own
                    found.setdefault(_view_identity(tensor), (name, tensor))
    return found


def _view_identity(tensor: Tensor) -> object:
    return compat.identity(tensor.untyped_storage()), Layout.of(tensor)


def _span(tensor: Tensor) -> range:
    """The elements of its storage, from the first that it reads to the last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(offset := int(tensor.storage_offset()), offset + reach + 1)


def _has_layout(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_neg() and type(tensor) is Tensor


def _needs_only_values(tensor: Tensor) -> bool:
    """Whether its values alone give it back."""
    if not _has_layout(tensor):
        return True
    is_aligned = tensor.numel() == 1 or not tensor.storage_offset() * tensor.itemsize % _ALIGNMENT
    usual = torch.empty(tensor.shape, device="meta").stride()
    return tensor.stride() == usual and is_aligned and not tensor.is_conj()


def _overlapping(values: list[Value]) -> Iterator[list[Value]]:
    """Groups that share memory. Weights that only lie in the same buffer stay apart."""
    by_storage: dict[object, list[Value]] = {}
    for value in values:
        data = _data(value)
        storage = (
            (compat.identity(data.untyped_storage()), data.dtype) if _has_layout(data) else value
        )
        by_storage.setdefault(storage, []).append(value)
    for sharing in by_storage.values():
        group: list[Value] = []
        stop = 0
        for value in sorted(sharing, key=lambda each: _span(_data(each)).start):
            span = _span(_data(value))
            if group and span.start >= stop:
                yield group
                group = []
            group.append(value)
            stop = max(stop, span.stop)
        yield group
