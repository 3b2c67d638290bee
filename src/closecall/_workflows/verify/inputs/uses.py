"""What the reference does with an input, which says what that input may be."""

from dataclasses import dataclass, field

import torch

from ...._core.tree import instances
from ...._program import ops
from ...._program.execute import evaluate
from ...._program.ir import Node, Program, Value, ends_of, only_moves


@dataclass
class Uses:
    """Of an integer tensor."""

    # Each is a size, and whether a value may equal it, as a length may and an index may not.
    bounds: list[tuple[int, bool]] = field(default_factory=list)
    special: set[int] = field(default_factory=set)  # compared with, as an ignored label is
    overwrites: bool = False  # so a repeated index would leave the result open
    accumulates: bool = False
    is_number: bool = True  # it only ever goes into arithmetic on floats


def uses_of(value: Value, program: Program) -> Uses:
    uses, pending, seen = Uses(), [value], {value}
    while pending:
        for node in program.consumers.get(current := pending.pop(), ()):
            if (size := _indexed_size(node, current)) is not None:
                uses.is_number = False
                uses.bounds.append((size, False))
                uses.overwrites |= _overwrites(node)
                uses.accumulates |= not _overwrites(node) and not only_moves(node)
            elif only_moves(node) or node.name in ops.CLAMPS:
                pending += (new := {each for each in node.results if not each.is_float} - seen)
                seen |= new
            elif node.name in ops.COMPARISONS:
                _note_comparison(uses, node, current)
            else:
                uses.is_number &= all(each.is_float for each in node.results)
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
    if node.name not in ops.STORES or node.get("accumulate") or node.get("reduce"):
        return False
    written = node.args[2 if node.name in ops.PUTS else 3]
    return isinstance(written, Value) and written.size > 1


def _note_comparison(uses: Uses, node: Node, value: Value) -> None:
    is_first = node.args[0] is value
    other = node.args[is_first]
    if isinstance(other, int) and node.name in ops.EQUALITIES:
        uses.special.add(other)
    elif isinstance(other, int):  # either side of a guard, such as slot >= 0
        first_above = other + (node.name in ("gt", "le"))
        uses.special |= {first_above - 1, first_above} if first_above > 1 else {first_above - 1}
    elif isinstance(other, Value):
        origin = [*ends_of(other)][-1]
        if origin.node and origin.node.name == "arange":
            is_length = node.name in (("gt", "le") if is_first else ("lt", "ge"))
            uses.bounds.append((origin.size, is_length))


def handles_nan(program: Program) -> bool:
    """Whether it asks after NaN or infinity. Other ops may drop one by accident."""
    return any(map(_asks_after_nan, program.nodes))


def _asks_after_nan(node: Node) -> bool:
    is_with_itself = node.name in ops.EQUALITIES and node.args[0] is node.args[1]  # as in isfinite
    return node.source.op in ops.ASKS_AFTER_NAN or (is_with_itself and node.source.op == node.name)


def is_maskable(value: Value, program: Program) -> bool:
    """A maximum, and so a softmax, takes an infinity for a masked element; a matmul does not."""
    pending, seen = [value], {value}
    while pending:
        for node in program.consumers.get(pending.pop(), ()):
            if node.name in ops.CHOOSES:
                return True
            if only_moves(node) or node.name in ops.BASIC_ARITHMETIC:
                pending += (new := set(node.results) - seen)
                seen |= new
    return False


def has_quotients(program: Program) -> bool:
    """Of which none has a meaning where there is nothing to divide by."""
    return any(node.name in ops.QUOTIENTS for node in program.nodes)


def has_racing_writes(program: Program) -> bool:
    """Whether it stores two values in one place, of which PyTorch promises neither."""
    return any(_loses_a_value(node) for node in program.nodes if _overwrites(node))


def _loses_a_value(node: Node) -> bool:
    if node.name in ops.PUTS:
        values = [node.results[0], node.args[2], *instances(node.args[1], Value)]
        result, written, *given = evaluate(Program(values))
        if not isinstance(node.args[1], list | tuple):
            return not result.take(given[0]).flatten().equal(written.flatten())
        kept = result[tuple(given.pop(0) if each else slice(None) for each in node.args[1])]
    else:
        result, written, index = evaluate(Program([node.results[0], node.args[3], node.args[2]]))
        is_scatter = node.name == "scatter"
        kept = (result.gather if is_scatter else result.index_select)(node.get("dim"), index)
        written = written[tuple(map(slice, kept.shape))]
    return not bool(torch.isclose(kept, written.to(kept.dtype), 0, 0, equal_nan=True).all())
