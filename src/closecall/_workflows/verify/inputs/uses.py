"""What the reference does with an input, which says what that input may be."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ...._core.tree import instances
from ...._program import ops
from ...._program.execute import evaluate
from ...._program.ir import Node, Program, Value, ends_of, only_moves

_NAN_AWARE = frozenset({"isnan", "nan_to_num", "isinf", "isposinf", "isneginf", "fmax", "fmin"})
_IGNORES_INFINITY = ops.EXTREMES | ops.PICKS_FIRST | ops.PICKS_ANY
_COMPARISONS = ops.EQUALITIES | {"lt", "le", "gt", "ge"}
_KEEPS_RANGE = frozenset({"clamp", "clamp_min", "clamp_max"})
_OVERWRITES = frozenset({"scatter", "index_copy"}) | ops.PUTS


@dataclass
class Uses:
    """Of an integer tensor."""

    # Each is a size, and whether a value may equal it, as a length may and an index may not.
    bounds: list[tuple[int, bool]] = field(default_factory=list)
    special: set[int] = field(default_factory=set)  # compared with, as an ignored label is
    overwrites: bool = False  # so a repeated index would leave the result open
    accumulates: bool = False


def uses_of(value: Value, program: Program) -> Uses:
    uses, pending, seen = Uses(), [value], {value}
    while pending:
        for node in program.consumers.get(current := pending.pop(), ()):
            if (size := _indexed_size(node, current)) is not None:
                uses.bounds.append((size, False))
                uses.overwrites |= _overwrites(node)
                uses.accumulates |= not _overwrites(node) and not only_moves(node)
            elif only_moves(node) or node.name in _KEEPS_RANGE:
                pending += (new := {each for each in node.results if not each.is_float} - seen)
                seen |= new
            elif node.name in _COMPARISONS:
                _note_comparison(uses, node, current)
    return uses


def _indexed_size(node: Node, index: Value) -> int | None:
    table, indices = node.inputs[0], node.get("indices")
    if table is index:
        return None
    if isinstance(indices, list | tuple) and index in indices:
        return table.shape[list(indices).index(index)]
    if indices is index:  # an embedding, or else a pooling's positions
        return table.shape[0] if node.get("weight") is table else None
    if node.get("index") is index and table.shape:
        return table.size if node.get("dim") is None else table.shape[node.get("dim")]
    return None


def _overwrites(node: Node) -> bool:
    is_put = node.name in _OVERWRITES and not (node.get("accumulate") or node.get("reduce"))
    written = node.args[-1] if node.name not in ops.PUTS else node.args[2]
    return is_put and isinstance(written, Value) and written.size > 1


def _note_comparison(uses: Uses, node: Node, value: Value) -> None:
    is_first = node.args[0] is value
    other = node.args[is_first]
    if isinstance(other, int) and node.name in ops.EQUALITIES:
        uses.special.add(other)
    elif isinstance(other, Value):
        origin = [*ends_of(other)][-1]
        if origin.node and origin.node.name == "arange":
            is_length = node.name in (("gt", "le") if is_first else ("lt", "ge"))
            uses.bounds.append((origin.size, is_length))


def handles_nan(program: Program) -> bool:
    """Whether it asks after NaN or infinity. Other ops may drop one by accident."""
    return any(
        {node.name, node.source.op} & _NAN_AWARE and _is_meant(node) for node in program.nodes
    )


def _is_meant(node: Node) -> bool:
    return node.source.op in _NAN_AWARE or node.source.op.startswith("nan")


def handles_infinity(program: Program) -> bool:
    """A maximum, and so a softmax, takes an infinity for a masked element."""
    return handles_nan(program) or any(node.name in _IGNORES_INFINITY for node in program.nodes)


def has_racing_writes(program: Program) -> bool:
    """Whether it stores two values in one place, of which PyTorch promises neither."""
    return any(_collisions(program))


def _collisions(program: Program) -> Iterator[bool]:
    for node in (each for each in program.nodes if each.name in _OVERWRITES and _overwrites(each)):
        is_put = node.name in ops.PUTS
        given = node.args[1] if is_put else node.get("index")
        indices = evaluate(Program(instances(given, Value)))
        if any(each.dtype == torch.bool for each in indices) or not indices[0].numel():
            continue
        if node.name == "scatter" and indices[0].ndim:
            yield bool(
                (indices[0].sort(node.get("dim")).values.diff(dim=node.get("dim")) == 0).any()
            )
        else:
            places = torch.stack([each.flatten() for each in torch.broadcast_tensors(*indices)], 1)
            yield len(places.unique(dim=0)) < len(places)
