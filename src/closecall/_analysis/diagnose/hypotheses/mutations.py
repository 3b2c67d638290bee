"""Mistakes of structure: a step left out, two values swapped, a mask that is one off."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ...._core.finding import Finding, Where
from ...._core.tree import substitute
from ...._program import ops
from ...._program.ir import Node, Program, Value, ends_of
from ...error_model.assignment import scalar_positions
from ...error_model.rules import MOVES, rule_for
from ..failure import Change, FailedOutput, Hypothesis, place, sites, unchanged

Values = dict[Value, Tensor]

# Budget: a kernel seldom takes more tensors of one shape, and the pairs grow as the square.
_MAX_ALIKE = 4


def structural_mutations(failure: FailedOutput) -> Iterator[Hypothesis]:
    if (values := failure.exact_values) is None:
        return
    steps = _whole_steps(failure)
    yield from _early_results(failure, values, steps)
    yield from _swaps(failure, values)
    yield from _skipped_steps(values, steps)


def _hypothesis(
    message_id: str, facts: dict[str, Any], where: Where, changes: Mapping[Node, Change]
) -> Hypothesis:
    return Hypothesis(Finding("bug", "formula", message_id, facts, where=where), changes)


def _given(value: Tensor, node: Node, args: Any, kwargs: Any) -> Tensor:
    return value


def shifted_masks(failure: FailedOutput) -> Iterator[Hypothesis]:
    if (values := failure.exact_values) is None:
        return
    masked = [node for node in failure.nodes(*ops.MASKS, "add") if _is_masked(node, values)]
    for nodes in sites([*masked, *failure.nodes(*ops.TRIANGLES)]):
        for is_wider in (True, False):
            changes = dict.fromkeys(nodes, partial(_with_moved_edge, is_wider))
            yield _hypothesis("mask_off_by_one", {}, place(nodes), changes)


def _is_masked(node: Node, values: Values) -> bool:
    return any(_is_mask(values[each]) and not _is_threshold(each) for each in node.inputs)


def _is_threshold(mask: Value) -> bool:
    """Such as x > 20, which follows the data and has no edge along a dimension."""
    node = [*ends_of(mask)][-1].node
    if node is None or node.name not in ops.COMPARISONS:
        return False
    return any(leaf.is_float and leaf.role == "input" for leaf in Program(node.inputs).leaves)


def _is_mask(x: Tensor) -> bool:
    """Of booleans, or of zeros and the huge negative numbers that attention adds."""
    if x.is_complex() or not x.ndim or x.shape[-1] < 2:
        return False
    if x.dtype == torch.bool:
        return True
    lowest = x.min()
    return bool(lowest.exp() == 0 and x.max() == 0 and ((x == 0) | (x == lowest)).all())


def _with_moved_edge(is_wider: bool, node: Node, args: Any, kwargs: Any) -> Tensor:
    if node.name in ops.TRIANGLES:
        return unchanged(node, (args[0], node.get("diagonal") + (1 if is_wider else -1)), {})

    def moved(x: Tensor) -> Tensor:
        if not _is_mask(x):
            return x
        pick = torch.maximum if is_wider else torch.minimum
        left = torch.cat([x[..., :1], x[..., :-1]], -1)
        right = torch.cat([x[..., 1:], x[..., -1:]], -1)
        return pick(x, pick(left, right))

    return unchanged(node, substitute(args, Tensor, moved), kwargs)


def _early_results(
    failure: FailedOutput, values: Values, steps: list[Node]
) -> Iterator[Hypothesis]:
    """The output is some earlier value, as after a loop that is one turn short."""
    output = failure.program.outputs[0]
    earlier = [
        node
        for node in steps
        if node is not output.node and _can_stand_for(node.results[0], output)
    ]
    if not earlier or output.node is None or len(output.node.outputs) > 1:
        return
    failure.work_left -= len(earlier) * output.size
    nearest = min(
        earlier, key=lambda n: float((failure.z - failure.in_sigma(values[n.results[0]])).norm())
    )
    facts = {"is_in_loop": nearest.source == output.node.source}
    change = partial(_given, values[nearest.results[0]])
    yield _hypothesis("stops_early", facts, place([nearest]), {output.node: change})


def _can_stand_for(value: Value, other: Value) -> bool:
    is_same_kind = value.is_float and value.dtype.is_complex == other.dtype.is_complex
    return is_same_kind and value.shape == other.shape


def _swaps(failure: FailedOutput, values: Values) -> Iterator[Hypothesis]:
    """Two arguments, or two pieces of one tensor, such as the halves of a gated unit."""
    groups: dict[Any, list[Value]] = {}
    for leaf in failure.program.leaves:
        if leaf.role == "input":
            groups.setdefault((None, leaf.shape, leaf.dtype), []).append(leaf)
    for node in failure.program.nodes:
        for piece in node.results if node.name in ops.PIECES else ():
            groups.setdefault((node.inputs[0], piece.shape, piece.dtype), []).append(piece)
    consumers = failure.program.consumers
    for (whole, shape, _), group in groups.items():
        alike = [value for value in group if value in consumers]
        for first, second in combinations(alike if len(alike) <= _MAX_ALIKE else [], 2):
            changes = failure.replacing({first: values[second], second: values[first]})
            facts = {"are_pieces": whole is not None, "shape": list(shape)}
            yield _hypothesis("swapped_values", facts, place(list(changes)), changes)


def _skipped_steps(values: Values, steps: list[Node]) -> Iterator[Hypothesis]:
    """One call passes an input on as it is. A constant that is left out is a wrong constant."""
    for nodes in sites([n for n in steps if n.source.part or not scalar_positions(n)]):
        starts = [_inputs_of_call(node) for node in nodes]
        # What several calls pass on may itself have changed, and only a direct input shows that.
        if len(nodes) > 1 and nodes[0].source.part:
            continue
        for chosen in zip(*starts, strict=False):
            changes = {
                node: partial(_passed_on, value, values[value])
                for node, value in zip(nodes, chosen, strict=True)
            }
            yield _hypothesis("skipped_step", {"step": nodes[0].source.op}, place(nodes), changes)


def _passed_on(value: Value, exact: Tensor, node: Node, args: Any, kwargs: Any) -> Tensor:
    direct = (given for written, given in zip(node.args, args, strict=True) if written is value)
    return next(direct, exact)


def _whole_steps(failure: FailedOutput) -> list[Node]:
    """The last part of each call that changes values."""
    return [
        node
        for node in failure.changeable
        if (node.source.part or _changes_values(node))
        and not any(
            _is_same_call(node, n) for n in failure.program.consumers.get(node.results[0], ())
        )
    ]


def _changes_values(node: Node) -> bool:
    is_move = rule_for(node) is MOVES or node.name == ops.CAST
    return not is_move or node.name in ops.MASKS | ops.TRIANGLES | ops.SIGNS


def _is_same_call(earlier: Node, later: Node) -> bool:
    first, second = earlier.source, later.source
    return first.part < second.part and replace(first, part=second.part) == second


def _inputs_of_call(last: Node) -> list[Value]:
    """Those that have the shape of its result."""
    parts, found = [last], []
    for part in parts:
        for value in part.inputs:
            if value.node and _is_same_call(value.node, part):
                parts += [value.node] * (value.node not in parts)
            elif _can_stand_for(value, last.results[0]) and value not in found:
                found.append(value)
    return found
