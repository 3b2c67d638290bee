"""For each op that can give a part of its result from parts of its inputs: which parts."""

import math

import torch

from .ir import Node, Value
from .schemas import is_pointwise

aten = torch.ops.aten

_LIKE_POINTWISE = {
    *("_to_copy", "detach", "alias", "expand", "_conj", "zeros_like", "ones_like", "full_like"),
    *("closecall::inject_error", "closecall::quantise"),
}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
_REDUCTIONS = {"sum", "amax", "amin", "prod"}
_ALONG_ONE_DIM = {"slice", "cat", "cumsum", *_SPLITS}
_RESHAPES = {"reshape", "unsqueeze", "squeeze"}


def input_dims(node: Node, dim: int) -> list[int | None] | None:
    """How to cut the node's inputs so as to cut its result along `dim`; None if one cannot."""
    has_one_form = len(node.outputs) == 1 or node.name in (*_SPLITS, "unbind")
    if not has_one_form or not node.inputs or not all(v.size for v in node.inputs):
        return None
    out, x, name = node.results[0], node.inputs[0], node.name
    rank = len(x.shape)
    if is_pointwise(node.op) or name in _LIKE_POINTWISE:
        dims = [dim - len(out.shape) + len(value.shape) for value in node.inputs]
        pairs = zip(node.inputs, dims, strict=True)
        return [d if d >= 0 and value.shape[d] > 1 else None for value, d in pairs]
    if name in ("mm", "bmm"):
        return [None if dim == rank - 1 else dim, None if dim == rank - 2 else dim]
    if name in _RESHAPES:
        before = math.prod(out.shape[:dim])
        same = (d for d in range(rank) if math.prod(x.shape[:d]) == before and x.shape[d] > 1)
        return [next(same)] if any(math.prod(x.shape[:d]) == before for d in range(rank)) else None
    if name in _REDUCTIONS:
        reduced = node.get("dim")
        reduced = {d % rank for d in ([reduced] if isinstance(reduced, int) else reduced or ())}
        kept = [d for d in range(rank) if d not in reduced]
        return [dim if len(out.shape) == rank else kept[dim]]
    if name in _ALONG_ONE_DIM:
        return None if node.get("dim") % rank == dim else [dim] * len(node.inputs)
    if name in ("select", "unbind"):
        return [dim + (dim >= node.get("dim") % rank)]
    if name == "stack":
        new = node.get("dim") % (rank + 1)
        return None if dim == new else [dim - (dim > new)] * len(node.inputs)
    if name == "embedding":
        return [1, None] if dim == len(out.shape) - 1 else [None, dim]
    if name == "unfold":
        return None if dim in (node.get("dimension") % max(rank, 1), rank) else [dim]
    if name == "constant_pad_nd":  # two amounts a dimension, from the last one backward
        return None if any(node.get("pad")[2 * (rank - 1 - dim) :][:2]) else [dim]
    if name == "flip":
        return None if dim in {d % rank for d in node.get("dims")} else [dim]
    if name == "permute":
        return [node.get("dims")[dim] % rank]
    if name in ("t", "transpose"):
        a, b = (0, rank - 1) if name == "t" else (node.get("dim0") % rank, node.get("dim1") % rank)
        return [{a: b, b: a}.get(dim, dim)]
    return None


def resized(value: Value, inputs: list[Value], shape: tuple[int, ...]) -> Value:
    """The part of `value` that has this shape, from the parts of its node's inputs."""
    whole, remaining = value.node, iter(inputs)
    assert whole is not None
    node, place = whole.copy(lambda _: next(remaining)), whole.outputs.index(value)
    if whole.name == "expand":
        node.args = inputs[0], list(shape)
    elif whole.name in _RESHAPES:
        node.become(aten.reshape.default, (inputs[0], list(shape)), {})
    elif whole.name == "unbind":
        node.become(aten.select.int, (inputs[0], whole.get("dim"), place), {})
    elif whole.name in _SPLITS:
        dim = whole.get("dim")
        start = sum(each.shape[dim] for each in whole.results[:place])
        node.become(aten.slice.Tensor, (inputs[0], dim, start, start + value.shape[dim]), {})
    return node.add_output(shape, value.dtype)
