"""Small questions about a program as it was recorded, before it is lowered."""

import math
from collections.abc import Iterator

import torch

from .._core.formats import format_of
from . import ops
from .ir import Node, Program, Source, Value

_PASSES_VALUES_ON = (
    ops.MOVES | ops.SATURATING | ops.CASTS | ops.STRIDED_RESHAPES | {ops.REINTERPRET}
)


def only_moves(node: Node) -> bool:
    """Whether its result holds its input's values, rearranged or cast."""
    return node.name in _PASSES_VALUES_ON


def is_arithmetic(node: Node) -> bool:
    return bool(node.inputs) and not only_moves(node)


def source_of(node: Node) -> Value | None:
    """The one tensor whose values a node passes on."""
    floats = [each for each in node.inputs if each.is_float]
    if node.name == "copy":
        return node.inputs[-1]
    return floats[0] if only_moves(node) and len(floats) == 1 else None


def ends_of(value: Value) -> Iterator[Value]:
    """The value, and those before it back to the last arithmetic."""
    step: Value | None = value
    while step is not None:
        yield step
        step = source_of(step.node) if step.node else None


def narrows(node: Node) -> bool:
    if node.name not in ops.CASTS:
        return False
    before, after = (format_of(each.dtype) for each in (node.inputs[-1], node.results[0]))
    return bool(before and after and after.eps > before.eps)


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    source = Source("_to_copy", is_declared=True)
    node = Node(torch.ops.aten._to_copy.default, (value,), {"dtype": dtype}, source)
    return node.add_output(value.shape, dtype)


def sum_length(node: Node) -> int:
    """How many terms may go into one result of an op in `ops.RUNNING_SUMS`."""
    if node.name in ops.MATMULS:
        return node.inputs[0].shape[-1]
    if node.name == "sum":
        return node.inputs[0].size // max(node.results[0].size, 1)
    terms = node.inputs[-1].shape
    return terms[node.get("dim")] if terms else 1


def values_of(program: Program) -> set[Value]:
    return {*program.consumers, *program.outputs}


def is_inexact(number: object) -> bool:
    """Counts, and fractions such as 0.5 down to 1/256, are written exactly."""
    return isinstance(number, float) and math.isfinite(number) and number * 2**8 % 1 != 0
