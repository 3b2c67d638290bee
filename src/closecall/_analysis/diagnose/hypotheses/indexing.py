"""Mistakes of addressing: strides ignored, a position off by one, elements in the other order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...._core.finding import Finding, Where
from ...._program import ops
from ...._program.execute import Results, run_exact
from ...._program.ir import Node, Value, ends_of
from ...._program.tensors import finite, widen
from ..failure import Change, FailedOutput, Hypothesis, distinct, place, sites, unchanged

Reorder = Callable[[Tensor], Tensor]

# Budget: a kernel seldom takes more tensors than this, and a model has hundreds.
_MAX_INPUTS = 12


def _inputs(failure: FailedOutput) -> dict[Value, Tensor]:
    leaves = [leaf for leaf in failure.program.leaves if leaf.size > 1 or not leaf.is_float]
    given = {leaf: leaf.data for leaf in leaves if leaf.data is not None}
    return given if len(given) <= _MAX_INPUTS else {}


def _alone_and_together(leaves: list[Value]) -> list[list[Value]]:
    """Queries and keys, or a table of cosines and one of sines, are addressed by the same code."""
    alike = ([each for each in leaves if each.shape == leaf.shape] for leaf in leaves)
    return distinct(*alike, *([leaf] for leaf in leaves), leaves)


def _about(leaves: list[Value], **facts: Any) -> dict[str, Any]:
    return {"shapes": [list(leaf.shape) for leaf in leaves], **facts}


def misread_inputs(failure: FailedOutput) -> Iterator[Hypothesis]:
    inputs = _inputs(failure)
    for how, read in (("contiguous", _as_contiguous), ("column-major", _as_transposed)):
        misread = {leaf: other for leaf, x in inputs.items() if (other := read(x)) is not None}
        for leaves in _alone_and_together(list(misread)):
            changes = failure.replacing({leaf: widen(misread[leaf]) for leaf in leaves})
            yield Hypothesis(
                Finding("bug", "layout", "misread_input", _about(leaves, how=how)), changes
            )


def _as_contiguous(x: Tensor) -> Tensor | None:
    """None if that changes nothing, or would read beyond the storage."""
    room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
    if x.is_contiguous() or room < x.numel():
        return None
    return x.as_strided([x.numel()], [1]).view(x.shape)


def _as_transposed(x: Tensor) -> Tensor | None:
    is_matrix = x.ndim > 1 and min(x.shape[-2:]) > 1
    return x.reshape(x.mT.shape).mT if is_matrix and x.is_contiguous() else None


def shifted_positions(failure: FailedOutput) -> Iterator[Hypothesis]:
    """A counter, given positions, or the row of a table, one too high or too low."""
    inputs = _inputs(failure)
    indices = [v for v in inputs if v.dtype in (torch.int32, torch.int64)]  # not quantised data
    tables = [v for v in inputs if v.is_float and v.size < failure.actual.numel()]
    for step in (1, -1):
        for nodes in sites(failure.any_nodes("arange")):
            facts = {"step": step, "what": "counter"}
            finding = Finding("bug", "index", "shifted_position", facts, where=place(nodes))
            yield Hypothesis(finding, dict.fromkeys(nodes, partial(_plus, step)))
        for what, chosen, shift in (("index", indices, torch.add), ("table", tables, _next_row)):
            for leaves in _alone_and_together(chosen):
                facts = _about(leaves, step=step, what=what)
                changes = failure.replacing({v: shift(widen(inputs[v]), step) for v in leaves})
                yield Hypothesis(Finding("bug", "index", "shifted_position", facts), changes)


def _plus(step: int, node: Node, args: Any, kwargs: Any) -> Tensor:
    return unchanged(node, args, kwargs) + step


def _next_row(table: Tensor, step: int) -> Tensor:
    dim = next(dim for dim, size in enumerate(table.shape) if size > 1)
    rows = table.movedim(dim, 0) if step > 0 else table.movedim(dim, 0).flip(0)
    # Ramps, sines and cosines obey t[n + 1] = c t[n] - t[n - 1], which gives the row beyond.
    inner = rows[1:-1]
    c = finite((inner.conj() * (rows[2:] + rows[:-2])).sum(0) / inner.abs().square().sum(0))
    moved = torch.cat([rows[1:], (c * rows[-1] - rows[-2])[None]])
    return (moved if step > 0 else moved.flip(0)).movedim(0, dim)


def other_orders(failure: FailedOutput) -> Iterator[Hypothesis]:
    yield from _other_pairs(failure)
    yield from _other_repeats(failure)


def _shuffled(dim: int, ways: int, x: Tensor) -> Tensor:
    """Every `ways`-th element first. With length / ways in its place, this undoes itself."""
    dim %= x.ndim
    return torch.unflatten(x, dim, (-1, ways)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def _other_pairs(failure: FailedOutput) -> Iterator[Hypothesis]:
    """Neighbours for halves, or halves for neighbours, as in rotary embeddings and gated units."""
    cuts = [node for node in failure.any_nodes(*ops.PIECES) if _takes_half(node)]
    joins = [node for node in failure.any_nodes(*ops.JOINS) if _joins_halves(node)]
    sources = dict.fromkeys(node.inputs[0] for node in cuts)
    groups = ([node for node in cuts if node.inputs[0] is source] for source in sources)
    for nodes, is_rejoined in product(distinct(cuts, *groups), (True, False)):
        is_interleaved = _is_interleaved(nodes[0])
        changes: dict[Node, Change] = dict.fromkeys(nodes, partial(_cut_otherwise, is_interleaved))
        if is_rejoined and joins:
            changes |= dict.fromkeys(joins, partial(_joined_otherwise, is_interleaved))
        elif is_rejoined:
            continue
        finding = Finding("bug", "layout", "other_pairs", {"is_interleaved": is_interleaved})
        if len(pieces := [v for node in nodes for v in node.results]) == 1:  # it has no partner
            how = "contiguous" if is_interleaved else "strided"
            finding = Finding("bug", "layout", "misread_input", _about(pieces, how=how))
        yield Hypothesis(replace(finding, where=place(nodes)), changes)


def _takes_half(node: Node) -> bool:
    return all(2 * piece.size == node.inputs[0].size > 2 for piece in node.results)


def _joins_halves(node: Node) -> bool:
    return len(node.inputs) == 2 and node.inputs[0].shape == node.inputs[1].shape


def _is_pair_axis(shape: tuple[int, ...], dim: int) -> bool:
    return len(shape) > 1 and dim % len(shape) == len(shape) - 1 and shape[-1] == 2


def _is_interleaved(node: Node) -> bool:
    return node.get("step") == 2 or _is_pair_axis(node.inputs[0].shape, node.get("dim"))


def _regrouped(x: Tensor, dim: int, to_halves: bool) -> Tensor:
    """Neighbours become halves, or the reverse."""
    flat = x.flatten(-2) if _is_pair_axis(tuple(x.shape), dim) else x
    dim = dim if flat is x else -1
    return _shuffled(dim, 2 if to_halves else flat.shape[dim] // 2, flat).reshape(x.shape)


def _cut_otherwise(is_interleaved: bool, node: Node, args: Any, kwargs: Any) -> Results:
    other = _regrouped(args[0], node.get("dim"), to_halves=not is_interleaved)
    return run_exact(node, (other, *args[1:]), kwargs)


def _joined_otherwise(is_interleaved: bool, node: Node, args: Any, kwargs: Any) -> Tensor:
    return _regrouped(unchanged(node, args, kwargs), node.get("dim"), to_halves=is_interleaved)


def _other_repeats(failure: FailedOutput) -> Iterator[Hypothesis]:
    """0 1 0 1 for 0 0 1 1, or the reverse, as where query heads share key heads."""
    repeats = {
        node: found for node in failure.any_nodes("reshape", "repeat") if (found := _repeat(node))
    }
    for nodes in distinct(list(repeats), *sites(list(repeats))):
        changes = {node: partial(_reordered, repeats[node]) for node in nodes}
        yield Hypothesis(Finding("bug", "layout", "other_repeats", where=_place_of(nodes)), changes)


def _place_of(nodes: list[Node]) -> Where:
    """Without the op, which is a bare reshape."""
    where = place(nodes)
    return Where(module=where.module, file=where.file, line=where.line)


def _repeat(node: Node) -> Reorder | None:
    """If the node repeats a tensor along one dimension, what puts the copies in the other order."""
    shape, result = node.inputs[0].shape, node.results[0].shape
    if node.name == "repeat":
        counts = node.get("repeats")
        dim = next((dim for dim, count in enumerate(counts) if count > 1), None)
        return None if dim is None else partial(_shuffled, dim, result[dim] // counts[dim])
    steps = (each.node for each in ends_of(node.inputs[0]) if each.shape == shape)
    expand = next((each for each in steps if each and each.name == "expand"), None)
    before = expand.inputs[0].shape if expand else ()
    grown = [
        dim for dim, size in enumerate(before) if len(before) == len(shape) and size < shape[dim]
    ]
    if len(grown) != 1 or len(result) >= len(shape):
        return None
    (dim,) = grown
    # The copies are merged with the dimension before them, or else with the one after.
    first = dim - 1 if dim and shape[dim - 1] > 1 else dim
    if first + 1 >= len(shape) or shape[first + 1] == 1:
        return None
    merged = math.prod(shape[:first]), shape[first], shape[first + 1], -1
    return lambda x: x.reshape(merged).transpose(1, 2).reshape(result)


def _reordered(reorder: Reorder, node: Node, args: Any, kwargs: Any) -> Tensor:
    return reorder(unchanged(node, args, kwargs))
