"""Between which steps do two programs with different results part?

A step whose values the other program lacks need not be wrong: it may be on another route to the
same result. So a step is left out of a span only on evidence. Either what follows from it is
found in the other program, or it comes after a step whose replacement mends the result, or the
other program ends in the very same op.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from .._core.formats import Format
from .._core.thresholds import explains
from .._core.tree import substitute
from .._program import ops
from .._program.ir import Node, Program, Source, Value, is_arithmetic
from .._program.tensors import distance, finite
from .exact_steps import ExactSteps, exact_steps, makes_values, squeezed, start_of
from .tables import from_data

# Budget: each program is run whole at least once, and what it computes is kept in float64.
_MAX_WORK, _MAX_KEPT = 2**30, 2**25
# Budget: of all the runs with one step replaced; and how many replacements each step gets.
_MAX_REPLACED_WORK, _MAX_RUNS, _TRIES = 2**30, 128, 2

_RESHAPES = ops.KEEPS_ORDER | ops.STRIDED_RESHAPES | {"expand"}
_ENDS_OF_OPS = ops.STRIDED_RESHAPES - {"view"}  # PyTorch's own, as at the end of a matmul


@dataclass(frozen=True)
class Span:
    """The steps of one program among which it parts from the other, in the order they run."""

    steps: list[Source] = field(default_factory=list)  # on data
    setup: list[Source] = field(default_factory=list)  # that make the tables which those read
    tables: list[Value] = field(default_factory=list)  # that are read, and that the other lacks
    first: Source | None = None  # the first step whose values the other lacks
    only: Source | None = None  # the op at fault, if it can be no other

    @classmethod
    def whole(cls, program: Program) -> "Span":
        """For a fault that may be anywhere."""
        return replace(_span(program.nodes, from_data(program), []), only=_only(program.nodes))


def spans(programs: Sequence[Program], working: Format, gap: float, share: float) -> list[Span]:
    """One for each lowered program. Their results are `gap` apart, which is `share` of one."""
    kept = sum(v.size for p in programs for n in p.nodes if is_arithmetic(n) for v in n.results)
    if kept > _MAX_KEPT or sum(each.work for each in programs) > _MAX_WORK:
        return list(map(Span.whole, programs))
    first, second = exact_steps(programs, working, gap)
    own, other = _ComparedProgram(first, second, share), _ComparedProgram(second, first, share)
    ends = _differing(own, other, _earliest_mend(own, other))
    sides = [(side, [pair[i] for pair in ends]) for i, side in enumerate((own, other))]
    nearest = [side.suspects(each, through_moves=False) for side, each in sides]
    return [
        side.span(side.suspects(each), side.only(*pair))
        for (side, each), pair in zip(sides, (nearest, nearest[::-1]), strict=True)
    ]


@dataclass(frozen=True)
class _DifferingValue:
    """A value that differs from its counterpart, and the step that reads it."""

    value: Value
    reader: Node | None
    is_setting: bool = False  # both come of one op on equal inputs, with other constants or flags


@dataclass
class _Suspects:
    nodes: set[Node] = field(default_factory=set)
    leaves: set[Value] = field(default_factory=set)  # that the other side lacks
    starts: set[Value] = field(default_factory=set)  # that it has
    # Steps beside a place at which an op may be missing, or the wrong tensor be passed.
    neighbours: set[Node] = field(default_factory=set)


class _ComparedProgram:
    def __init__(self, steps: ExactSteps, other: ExactSteps, share: float) -> None:
        self.steps, self._other, self._share = steps, other, share
        self.is_found, self.has_twin = cache(self._is_found), cache(self._has_twin)

    def equals(self, own: Value, theirs: Value) -> bool:
        return self.steps.equals(own, self._other, theirs, self._share)

    def _has_twin(self, value: Value) -> bool:
        alike = self._other.by_shape.get(squeezed(value.shape), [])
        return any(self.equals(value, each) for each in alike)

    def _is_found(self, value: Value) -> bool:
        """Whether the other side computes each of its elements."""
        result = self.steps.computed.get(value)
        return result is not None and self._other.has_elements(result, self._share)

    def _agrees(self, value: Value) -> bool:
        """A pointwise op on one tensor gives the same elements even if they are out of order."""
        if self.has_twin(value) or (node := value.node) is None:
            return self.has_twin(value)
        operands = self.steps.data.intersection(node.inputs)
        mixes = len(operands) > 1 or torch.Tag.pointwise not in node.op.tags
        return mixes and self.is_found(value) and bool(self.steps.computed[value].any())

    def suspects(self, ends: Iterable[_DifferingValue], through_moves: bool = True) -> _Suspects:
        """A move may give a tensor that the other side has too, and still pick the wrong one."""
        found = _Suspects()
        for end in ends:
            if end.is_setting and end.value.node:
                found.nodes.add(end.value.node)
                continue
            value, is_table = end.value, end.value not in self.steps.data
            # If it has the right elements, any move before it may have put them out of order.
            is_order = self._agrees(value) and not self.has_twin(value)
            if self._agrees(value) or is_table or self._is_other_input(value):
                found.neighbours.update(filter(None, [end.reader, value.node]))
            self._walk(value, found, self.has_twin if is_order else self._agrees, through_moves)
        return found

    def _is_other_input(self, value: Value) -> bool:
        """Whether it only passes on data that the other side never reads."""
        program = Program([value])
        inputs = self.steps.data.intersection(program.leaves)
        return not (any(map(makes_values, program.nodes)) or any(map(self.has_twin, inputs)))

    def _walk(
        self, start: Value, found: _Suspects, stops: Callable[[Value], bool], through_moves: bool
    ) -> None:
        pending, seen = [start], set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value.node and value.node.source.op in _ENDS_OF_OPS:
                pending += value.node.inputs
                continue
            is_moved = value.node is not None and not makes_values(value.node)
            if stops(value) and not (is_moved and through_moves):
                found.starts.add(value)
            elif value.node is None:
                found.leaves.add(value)
            else:
                found.nodes.update([value.node] if is_moved or not self._agrees(value) else [])
                pending += value.node.inputs

    def only(self, own: _Suspects, theirs: _Suspects) -> Source | None:
        """One op, where the other side has one at most, on the same tensors."""
        is_same_start = all(
            any(self.equals(value, each) for each in theirs.starts)
            for value in own.starts & self.steps.data
        )
        # Against several ops, one of those may be missing before this one.
        is_alone = not (own.neighbours or own.leaves) and len(_arithmetic(theirs.nodes)) < 2
        only = _only(own.nodes) if is_alone and is_same_start else None
        return only or Span.whole(self.steps.program).only

    def span(self, own: _Suspects, only: Source | None) -> Span:
        nodes = sorted(own.nodes | own.neighbours, key=lambda node: node.serial)
        tables = [leaf for leaf in self.steps.program.leaves if leaf in own.leaves]
        new = (
            node.source
            for node in nodes
            for value in node.results
            if node.source.file and value in self.steps.computed and not self.is_found(value)
        )
        return replace(_span(nodes, self.steps.data, tables), first=next(new, None), only=only)


def _earliest_mend(own: _ComparedProgram, other: _ComparedProgram) -> tuple[Value, Value]:
    """A step, and one of the other side's that gives the right result when put in its place."""
    steps, theirs = own.steps, other.steps
    (output,), (due,) = steps.program.outputs, theirs.program.outputs
    unexplained = own.suspects([_DifferingValue(output, None)]).nodes
    # The gap is infinite if one result holds a NaN.
    gap = min(distance(steps.result, theirs.result), float(finite(theirs.result * 1.0).norm()))
    runs = min(_MAX_REPLACED_WORK // max(steps.program.work, 1), _MAX_RUNS)
    for value, result in steps.computed.items():
        if value.node not in unexplained or own.is_found(value):
            continue
        apart = {
            each: float(finite(start_of(result, known) - known.squeeze()).norm())
            for each, known in theirs.computed.items()
            if known.dtype == result.dtype and _fits(each, value)
        }
        for each in sorted(apart, key=apart.__getitem__)[:_TRIES]:
            if (runs := runs - 1) < 0:
                return output, due
            left = distance(steps.result_with(value, theirs.computed[each]), theirs.result)
            if explains(left**0.5, gap**0.5):  # twice over, since a part may explain most
                return value, each
    return output, due


def _fits(part: Value, whole: Value) -> bool:
    """Whether they have one shape, or the whole is longer in one dimension."""
    shapes = squeezed(part.shape), squeezed(whole.shape)
    unequal = [(a, b) for a, b in zip(*shapes, strict=False) if a != b]
    return len(shapes[0]) == len(shapes[1]) and len(unequal) < 2 and part.size <= whole.size


def _differing(
    own: _ComparedProgram, other: _ComparedProgram, start: tuple[Value, Value]
) -> list[tuple[_DifferingValue, _DifferingValue]]:
    """Back from a pair of values, through the ops that are the same on both sides."""
    found, seen = [], set()
    pending = [(_DifferingValue(start[0], None), _DifferingValue(start[1], None))]
    while pending:
        ends = pending.pop()
        values = ends[0].value, ends[1].value
        if values in seen or own.equals(*values):
            continue
        seen.add(values)
        made = [_before_reshapes(each) for each in values]
        first, second = made[0].node, made[1].node
        if not (first and second and _form(first, made[0]) == _form(second, made[1])):
            found.append(ends)
            continue
        pairs = list(zip(first.inputs, second.inputs, strict=True))
        if settings(first) == settings(second):
            pending += [(_DifferingValue(a, first), _DifferingValue(b, second)) for a, b in pairs]
        elif all(own.equals(*pair) for pair in pairs):
            found.append(
                (_DifferingValue(made[0], None, True), _DifferingValue(made[1], None, True))
            )
        else:
            found.append(ends)
    return found or [(_DifferingValue(start[0], None), _DifferingValue(start[1], None))]


def _before_reshapes(value: Value) -> Value:
    while value.node and value.node.name in ops.KEEPS_ORDER and not _truncates(value.node):
        value = value.node.inputs[0]
    return value


def _truncates(node: Node) -> bool:
    return node.inputs[0].is_float and not node.results[0].is_float


def _form(node: Node, result: Value) -> object:
    return node.op, [each.shape for each in node.inputs], node.outputs.index(result)


def settings(node: Node) -> str:
    """Its constants and flags."""
    return repr(substitute((node.args, node.kwargs), Value | torch.device, lambda _: None))


def _span(nodes: Sequence[Node], data: set[Value], tables: list[Value]) -> Span:
    steps = _calls(node for node in nodes if not data.isdisjoint(node.inputs))
    setup = [each for each in _calls(nodes) if each not in steps]
    return Span(steps, setup, tables) if steps else Span(setup, [], tables)


def _calls(nodes: Iterable[Node]) -> list[Source]:
    """A fused op counts once, and so does a line that runs again."""
    return list(dict.fromkeys(replace(n.source, part=0) for n in nodes if n.source.file))


def _arithmetic(nodes: Iterable[Node]) -> list[Source]:
    return _calls(filter(is_arithmetic, nodes))


def _only(nodes: Collection[Node]) -> Source | None:
    """Reshapes and casts on the line of an op count as part of it, as does a weight's transpose."""

    def is_part(node: Node) -> bool:
        is_of_weight = node.name == "t" and node.inputs[0].node is None
        return is_of_weight or node.source.op in _RESHAPES

    calls, main = _calls(nodes), _calls(node for node in nodes if not is_part(node))
    is_one_line = len({(each.file, each.line) for each in calls}) == 1
    if is_one_line and main and main == _arithmetic(nodes):
        calls = main
    return calls[0] if len(calls) == 1 else None
