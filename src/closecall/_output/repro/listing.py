"""A recorded program as Python source: a line for each ATen op, as the user's code ran it."""

from collections.abc import Mapping
from typing import Any

import torch

from ..._core.tree import leaves, substitute
from ..._program import compat, ops
from ..._program.ir import Node, Program, Source, Value
from ..cases.case import Identifiers, SavedInput
from ..cases.script import ProgramListing, literal, wrapped
from ..cases.storage import shareable_path
from ..results.writing import printable
from .inputs import RESERVED

aten = torch.ops.aten

_HELPERS = {ops.READ: "window", ops.WRITE: "written"}
_NO_EFFECT = {"pin_memory": False, "layout": torch.strided, "non_blocking": False}
# More results than this, as from `unbind`, are kept as a list.
_MAX_UNPACKED = 6


class _Code(str):
    """An argument that is already source."""


def listing_of(
    program: Program, inputs: Mapping[Value, SavedInput], keys: list[str]
) -> ProgramListing:
    writer = _ListingWriter(program, inputs)
    for node in program.nodes:
        writer.add(node)
    pairs = zip(keys, program.outputs, strict=True)
    items = [f'"{key}": {writer.names[value]}' for key, value in pairs]
    lines = [*writer.lines, wrapped("return {", items, "}", indent=4)]
    used = set(program.leaves)
    parameters = [record for value, record in inputs.items() if value in used]
    return ProgramListing(
        parameters, lines, sorted(writer.dtypes), writer.helpers, sorted(writer.foreign)
    )


class _ListingWriter:
    def __init__(self, program: Program, inputs: Mapping[Value, SavedInput]) -> None:
        self.names = {value: record.key for value, record in inputs.items()}
        self.lines: list[str] = []
        self.dtypes: set[str] = set()
        self.helpers: set[str] = set()
        self.foreign: set[str] = set()
        self._identifiers = Identifiers({*RESERVED, *self.names.values()})
        self._needed = {*program.consumers, *program.outputs}
        self._location = ""

    def add(self, node: Node) -> None:
        if node.name in ops.ALIASES:
            self.names[node.results[0]] = self.names[node.inputs[0]]
            return
        self._comment_location(node.source)
        if node.sparse:
            self.lines.append(
                "    # It was given sparse tensors, which are stored here as dense ones."
            )
        written = self._copy_written(node)
        function, args, kwargs = self._call(node)
        args, kwargs = substitute((args, kwargs), Value, lambda value: written.get(value, value))
        items = [*map(self._code, args), *(f"{k}={self._code(v)}" for k, v in kwargs.items())]
        changed = [item for name in node.mutates for item in leaves([node.get(name)])]
        count = len(node.outputs) - len(changed)
        for before, after in zip(changed, node.outputs[count:], strict=True):
            if after is not None:
                self.names[after] = written[before]
        returned = node.outputs[:1] if _is_plain_attention(node, self._needed) else node.outputs
        start, end = self._assignment(node, returned[:count])
        self.lines.append(wrapped(f"{start}{function}(", items, f"){end}", indent=4))

    def _comment_location(self, source: Source) -> None:
        file = source.file or ""
        is_real = file and not file.startswith("<")  # as the code of an fx graph is not
        line = f"{shareable_path(file)}:{source.line}" if is_real else None
        location = ", ".join(filter(None, (source.module and f"module {source.module}", line)))
        if location and location != self._location:
            self._location = location
            self.lines.append(f"    # {printable(location)}")

    def _copy_written(self, node: Node) -> dict[Value, _Code]:
        """An op with no pure variant writes to copies, so that every name keeps its value."""
        copies = {}
        for value in (item for name in node.mutates for item in leaves([node.get(name)])):
            if isinstance(value, Value) and value not in copies:
                copies[value] = _Code(self._identifiers.new(f"new_{self.names[value]}"))
                self.lines.append(f"    {copies[value]} = {self.names[value]}.clone()")
        return copies

    def _call(self, node: Node) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        # The script does not repeat in-place writes, so a view of their result may have to copy.
        if node.name in ops.STRIDED_RESHAPES and node.op is not aten.view.dtype:
            return "aten.reshape.default", (node.args[0], list(node.results[0].shape)), {}
        if node.name in _HELPERS:
            self.helpers.add(_HELPERS[node.name])
            return _HELPERS[node.name], node.args, {}
        if node.name == ops.REINTERPRET:
            source, target = (_Code(name) for name in node.args[1:])  # never widened
            bits = f"{self.names[node.args[0]]}.to({source}).contiguous()"
            return "aten.view.dtype", (_Code(bits), target), {}
        if _is_plain_attention(node, self._needed):
            return "aten.scaled_dot_product_attention.default", *_attention_arguments(node)
        kwargs = {k: v for k, v in node.kwargs.items() if _NO_EFFECT.get(k, ...) is not v}
        if node.op is aten.zeros.default:  # the recorder's own, for uninitialised memory
            kwargs.setdefault("device", torch.device("cpu"))
        if node.op.namespace not in ("aten", "prims"):
            self.foreign.add(str(node.op))
        prefix = "" if node.op.namespace == "aten" else "torch.ops."
        name = str(node.op).removesuffix(".from")  # a keyword; the op then finds its own overload
        return prefix + name, node.args, kwargs

    def _assignment(self, node: Node, results: list[Value | None]) -> tuple[str, str]:
        """What comes before the call, and after it."""
        stem = node.name.rpartition("::")[2].removeprefix("native_").removeprefix("_")
        stem = "attention" if "scaled_dot_product" in stem else stem
        returns = [isinstance(each.type, torch.ListType) for each in compat.schema(node.op).returns]
        if not results:
            return "", ""
        if len(results) == 1 and not any(returns):
            return f"{self._name(results[0], stem)} = ", ""
        is_nested = len(returns) > 1 and any(returns)
        start, end = ("list(torch.utils._pytree.tree_leaves(", "))") if is_nested else ("", "")
        if len(results) > _MAX_UNPACKED:
            name = self._identifiers.new(stem)
            self.names |= {v: f"{name}[{index}]" for index, v in enumerate(results) if v}
            return f"{name} = {start}", end
        names = [self._name(value, stem) for value in results]
        return f"{', '.join(names) if len(names) > 1 else f'({names[0]},)'} = {start}", end

    def _name(self, value: Value | None, stem: str) -> str:
        if value is None or value not in self._needed:
            return "_"
        self.names[value] = self._identifiers.new(stem)
        return self.names[value]

    def _code(self, item: Any) -> str:
        if isinstance(item, Value):
            return self.names[item]
        if isinstance(item, str):
            return item if isinstance(item, _Code) else literal(item)
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self._code, item))}]"
        if isinstance(item, torch.dtype):
            return self._dtype(item)
        if isinstance(item, torch.device):
            self.helpers.add("device")
            return "device"
        if isinstance(item, complex):
            return f"complex({self._code(item.real)}, {self._code(item.imag)})"
        if isinstance(item, float):
            return literal(float(item))
        if item is None or type(item) in (bool, int, torch.layout, torch.memory_format):
            return str(item)
        if isinstance(item, torch.Generator):  # draws are frozen, so this op does not use it
            return "None"
        self.foreign.add(f"an argument of type {type(item).__name__}")
        return "..."

    def _dtype(self, dtype: torch.dtype) -> str:
        """A cast to float8 or to integers is part of the mathematics, and stays as it is."""
        is_float = dtype.is_floating_point or dtype.is_complex
        if not is_float or dtype.itemsize == 1 or dtype.to_real() == torch.float64:
            return str(dtype)
        self.dtypes.add(name := str(dtype).removeprefix("torch."))
        return name


def _is_plain_attention(node: Node, needed: set[Value]) -> bool:
    """Each device has attention ops of its own. The call that the user made runs on any."""
    if node.name not in ops.SDPA or not needed.isdisjoint(node.outputs[1:]):
        return False
    is_square = node.args[0].shape[-2] == node.args[1].shape[-2]
    is_lower_right = node.name in ops.FLASH_ATTENTION and node.get("is_causal") and not is_square
    return not is_lower_right and not node.args[0].format.is_float8


def _attention_arguments(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    query, key, value = node.args[:3]
    options = {
        "attn_mask": node.get("attn_mask") or node.get("attn_bias"),
        "is_causal": node.get("is_causal") or None,
        "scale": node.get("scale"),
        "enable_gqa": query.shape[-3] != key.shape[-3] or None,
    }
    return (query, key, value), {name: each for name, each in options.items() if each is not None}
