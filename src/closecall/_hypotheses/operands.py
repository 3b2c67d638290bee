"""Products whose operands are cut to a narrower format first."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from .._formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format
from .._rounding.noise import round_to
from .._rounding.rules.products import is_convolution, operand_format
from .._tape.program import Node
from .._verdict import Finding
from .case import Case, Guess, place, unchanged


def guesses(case: Case) -> Iterator[Guess]:
    products = case.nodes("mm", "bmm")
    convolutions = [node for node in products if is_convolution(node)]
    # Fused attention has switches of its own, so it often keeps its precision.
    plain = [node for node in products if "attention" not in node.source.op]
    others = [node for node in products if node not in convolutions]
    for nodes in dict.fromkeys(map(tuple, (products, convolutions, others, plain))):
        for format, truncated in _cuts(case) if nodes else ():
            allowed = (operand_format(n, case.terms.contract, case.arithmetic) for n in nodes)
            if not all(each and each.fraction_bits <= format.fraction_bits for each in allowed):
                change = partial(_cut, format, truncated)
                yield Guess(finding(list(nodes), format, truncated), dict.fromkeys(nodes, change))


def _cuts(case: Case) -> list[tuple[Format, bool]]:
    cuts = [(TF32, False), (TF32, True), (BFLOAT16, False), (BFLOAT16, True), (FLOAT16, False)]
    return cuts if case.arithmetic is FLOAT32 else [(FLOAT32, False), *cuts]


def finding(nodes: list[Node], format: Format, truncated: bool | None) -> Finding:
    kinds = sorted({"convolution" if is_convolution(node) else "matmul" for node in nodes})
    facts = {"place": "operands", "format": format.name, "products": kinds, "truncated": truncated}
    return Finding("precision-loss", format.name, "narrow_operands", facts, where=place(nodes))


def _cut(format: Format, truncated: bool, node: Node, args: Any, kwargs: Any) -> Tensor:
    return unchanged(node, tuple(round_to(x, format, truncated) for x in args), kwargs)
