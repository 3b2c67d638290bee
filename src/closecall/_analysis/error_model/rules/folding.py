"""A factor on a product's result may go into an operand first, and be stored with it.

Exporters fold batch norm into a convolution's weights in this way. Attention kernels scale their
queries, and quantised layers their weights.
"""

import torch
from torch import Tensor

from ...._core.formats import FLOAT16, TF32, format_of
from ...._program.execute import evaluate
from ...._program.ir import Node, Program, Value
from ..noise import finite, rounding
from .registry import OpContext

_RESHAPES = ("reshape", "squeeze", "unsqueeze")
_COPIES = ("clone", "alias", "detach", "_to_copy", "closecall::inject_error")
_PASSED = (*_RESHAPES, *_COPIES, "t", "transpose", "permute")


def folded_operand(step: OpContext) -> dict[int, Tensor]:
    """The RMS error that folding leaves in an operand, by its position."""
    if not (step.inside.is_half and step.operands.is_half) or step.result.is_complex():
        return {}
    factor = _factor(_epilogue(step.node.results[0], step.program))
    if factor is None:
        return {}
    # As for any step: where the reference upcasts float16, a kernel must not lose range.
    has_range = step.inside is FLOAT16 and format_of(step.node.results[0].dtype) is not FLOAT16
    for index, line in ((1, factor[..., :1, :]), (0, factor[..., :1])):
        if (factor == line).all():
            folded = rounding(step.inputs[index] * line, TF32 if has_range else step.inside)
            return {index: finite(folded.div_(line.abs()))}
    return {}


def _epilogue(product: Value, program: Program) -> list[tuple[Node, Value]]:
    """The moves, biases and factors that alone use a product, each with the value that it reads."""
    longest_line = product.size // min(product.shape[-2:])
    chain, value = [], product
    while len(users := program.consumers.get(value, [])) == 1 and value not in program.outputs:
        (node,) = users
        is_first = node.args[0] is value
        is_affine = node.name in ("add", "sub", "mul") or (node.name == "div" and is_first)
        others = [each for each in node.inputs if each is not value]
        is_kept = node.results[0].dtype.is_floating_point and node.results[0].size == value.size
        if not (is_kept and (is_affine or (is_first and node.name in _PASSED))):
            break
        if is_affine and not _are_coefficients(others, longest_line):
            break
        chain.append((node, value))
        value = node.results[0]
    return chain


def _are_coefficients(values: list[Value], size: int) -> bool:
    """Whether they can be had beforehand, from nothing larger than `size`."""
    pending, seen = list(values), set(values)
    while pending:
        value = pending.pop()
        if value.size > size:
            return False
        fresh = set(value.node.inputs if value.node else ()) - seen
        pending += fresh
        seen |= fresh
    return True


def _factor(epilogue: list[tuple[Node, Value]]) -> Tensor | None:
    """What each element of the product is multiplied by. None if only by powers of two."""
    factor, is_exact = None, True
    for node, value in reversed(epilogue):
        if node.name in ("mul", "div"):
            other = node.args[node.args[0] is value]
            other = evaluate(Program([other]))[0] if isinstance(other, Value) else other
            other = torch.as_tensor(other, dtype=torch.float64)
            other = other if node.name == "mul" else other.reciprocal()
            is_exact &= bool((other.frexp().mantissa.abs() == 0.5).all())
            factor = (other if factor is None else factor * other).expand(node.results[0].shape)
        if factor is not None:
            factor = _moved_back(node, factor).reshape(value.shape)
    return None if is_exact else factor


def _moved_back(node: Node, x: Tensor) -> Tensor:
    if node.name == "permute":
        return x.movedim(list(range(x.ndim)), node.get("dims"))
    return node.op(x, *node.args[1:]) if node.name in ("t", "transpose") else x
