"""Products whose operands are cut to a narrower format first."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ...._core.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format
from ...._program.ir import Node
from ...._verdict import Finding
from ...error_model.noise import Lane, round_to, rounding
from ...error_model.rules.matmul import is_convolution, operand_format
from ..failure import Change, FailedOutput, Hypothesis, place, unchanged

# About what a whole correct layer loses. On roberta-base, 2 left the draws too alike.
_DRAW_ULPS = 16.0


def narrow_operands(failure: FailedOutput) -> Iterator[Hypothesis]:
    products = failure.nodes("mm", "bmm")
    convolutions = [node for node in products if is_convolution(node)]
    # Fused attention has switches of its own, so it often keeps its precision.
    plain = [node for node in products if "attention" not in node.source.op]
    others = [node for node in products if node not in convolutions]
    groups = list(filter(None, dict.fromkeys(map(tuple, (products, convolutions, others, plain)))))
    for format, truncated in _cuts(failure):
        for nodes in groups:
            allowed = (
                operand_format(n, failure.config.contract, failure.arithmetic) for n in nodes
            )
            if not all(each and each.fraction_bits <= format.fraction_bits for each in allowed):
                draw = partial(_changes, nodes, format, truncated, failure.arithmetic)
                yield Hypothesis(
                    operand_finding(list(nodes), format, truncated), draw(0), redraw=draw
                )


def _cuts(failure: FailedOutput) -> list[tuple[Format, bool]]:
    cuts = [(TF32, False), (TF32, True), (BFLOAT16, False), (BFLOAT16, True), (FLOAT16, False)]
    return cuts if failure.arithmetic is FLOAT32 else [(FLOAT32, False), *cuts]


def operand_finding(nodes: list[Node], format: Format, truncated: bool | None) -> Finding:
    kinds = sorted({"convolution" if is_convolution(node) else "matmul" for node in nodes})
    facts = {"place": "operands", "format": format.name, "products": kinds, "truncated": truncated}
    return Finding("precision-loss", format.name, "narrow_operands", facts, where=place(nodes))


def _changes(
    nodes: tuple[Node, ...], format: Format, truncated: bool, arithmetic: Format, draw: int
) -> dict[Node, Change]:
    """Draws differ as two correct kernels do: by a few ulp in the result of each product."""

    def change(node: Node, args: Any, kwargs: Any) -> Tensor:
        y = unchanged(node, tuple(round_to(x, format, truncated) for x in args), kwargs)
        return y + Lane(draw).scatter(rounding(y, arithmetic, _DRAW_ULPS), y, 0) if draw else y

    return dict.fromkeys(nodes, change)
