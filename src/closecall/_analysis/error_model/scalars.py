"""Python numbers in a program, which a kernel holds in one of its own formats."""

import math
from typing import Any

from ..._core.formats import Format
from ..._program import ops
from ..._program.ir import Node
from ..._program.schemas import is_pointwise
from .rules import rule_for


def scalar_positions(node: Node) -> list[int]:
    """Where the node's arguments are constants of the mathematics, and not sizes or flags."""
    if node.name == ops.INJECT_ERROR:
        return []
    kinds = (int, float, complex) if is_pointwise(node.op) else (float, complex)
    return [index for index, item in enumerate(node.args) if type(item) in kinds]


def constant_positions(node: Node) -> list[int]:
    """The same, without those of an op that has no rule to say what it does with them."""
    return [] if rule_for(node).is_fallback else scalar_positions(node)


def rounded(number: complex, format: Format) -> complex:
    if isinstance(number, complex):
        return complex(rounded(number.real, format), rounded(number.imag, format))
    if not abs(number) <= format.largest:
        return number
    exponent = math.frexp(max(abs(number), format.tiny))[1]
    spacing = math.ldexp(format.eps, exponent - 1)
    return round(number / spacing) * spacing


def with_rounded(args: tuple[Any, ...], positions: list[int], format: Format) -> tuple[Any, ...]:
    return tuple(rounded(x, format) if i in positions else x for i, x in enumerate(args))


def scalar_errors(node: Node, format: Format) -> dict[int, complex]:
    """The error of each constant that `format` cannot hold, by its position."""
    if node.name == "arange":
        return {}
    errors = {i: rounded(node.args[i], format) - node.args[i] for i in constant_positions(node)}
    return {index: error for index, error in errors.items() if abs(error) > 0}


def is_exact_scaling(node: Node) -> bool:
    """A product with a power of two changes only the exponent."""
    factor = node.args[1] if node.name in ops.SCALINGS else None
    return isinstance(factor, int | float) and abs(math.frexp(factor)[0]) == 0.5
