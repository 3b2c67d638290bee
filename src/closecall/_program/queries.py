"""Small questions about a program as it was recorded, before it is lowered."""

import math
from collections.abc import Iterator

import torch

from .._analysis.error_model.rules.registry import RULES
from .._core.formats import format_of
from .ir import Node, Program, Source, Value

_CASTS = ("_to_copy", "copy")


def only_moves(node: Node) -> bool:
    """Whether its result holds its input's values, rearranged or cast."""
    rule = RULES.get(node.name)
    is_view = node.name in ("view", "_unsafe_view", "_reshape_alias", "closecall::reinterpret")
    return node.name in _CASTS or is_view or bool(rule and rule.is_exact and not rule.discontinuous)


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
    if node.name not in _CASTS:
        return False
    before, after = (format_of(each.dtype) for each in (node.inputs[-1], node.results[0]))
    return bool(before and after and after.eps > before.eps)


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    source = Source("_to_copy", is_declared=True)
    node = Node(torch.ops.aten._to_copy.default, (value,), {"dtype": dtype}, source)
    return node.add_output(value.shape, dtype)


def values_of(program: Program) -> set[Value]:
    return {*program.consumers, *program.outputs}


def is_inexact(number: object) -> bool:
    """Counts, and fractions such as 0.5 down to 1/256, are written exactly."""
    return isinstance(number, float) and math.isfinite(number) and number * 2**8 % 1 != 0
