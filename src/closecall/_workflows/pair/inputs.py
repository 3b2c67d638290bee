"""Where the inputs end and the code under test begins.

A recording goes back to the random draws. But a kernel was given `randn(n).half()` as it came
out, so that rounding is no error of the kernel's. Such values become leaves, with the bits that
they had.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..._core.formats import Format, format_of
from ..._program.execute import evaluate_as_recorded
from ..._program.ir import (
    Node,
    Program,
    Value,
    ends_of,
    is_arithmetic,
    narrows,
    only_moves,
    values_of,
)
from ..._program.lower import rewrite
from ..._program.schemas import is_pointwise
from .sides import Side

Fed = Mapping[Value, Format | None]


def from_shared_inputs(first: Side, second: Side) -> tuple[Side, Side]:
    """Both start from what they have in common."""
    shared = values_of(first.program) & values_of(second.program)
    whole = Program([*first.program.outputs, *second.program.outputs])
    inputs = _prepared(whole, shared, {}, min(first.format.eps, second.format.eps))
    programs = _starting_at(inputs, [first.program, second.program])
    return replace(first, program=programs[0]), replace(second, program=programs[1])


def from_kernel_inputs(reference: Side, kernel: Side, fed: Fed) -> tuple[Side, list[Format] | None]:
    """The reference starts from what the opaque side was given.

    Also gives the narrower formats to which any of that was cast on its way there, or None
    if it was not seen to be given anything.
    """
    program = reference.program
    own = values_of(program) - set(ends_of(program.outputs[0]))
    given = {value: fed[value] for value in own if value in fed}
    known = own & {*given, *values_of(kernel.program)}
    inputs = _prepared(program, known, given, kernel.format.eps)
    narrowed = [
        format
        for value, format in given.items()
        if format and format.eps > (format_of(value.dtype) or format).eps
    ]
    return replace(
        reference, program=_starting_at(inputs, [program])[0]
    ), narrowed if given else None


def surely_fed(reference: Side, fed: Fed) -> Fed:
    """Without what sums went into: a test may have taken that out of PyTorch only to look at it."""
    computed: set[Value] = set()
    for node in reference.program.nodes:
        is_plain = not is_arithmetic(node) or is_pointwise(node.op)
        if not is_plain or not computed.isdisjoint(node.inputs):
            computed.update(node.results)
    return {v: fed[v] for v in values_of(reference.program) - computed if v in fed}


def _before_upcasts(value: Value) -> Value:
    """Both sides may start from `x.float()`. It is still 16-bit data."""
    return min(ends_of(value), key=lambda each: each.dtype.itemsize)


def _prepared(program: Program, known: set[Value], fed: Fed, compared_eps: float) -> set[Value]:
    """`known`, and what the test only does to make its data ready."""
    inputs = {*map(_before_upcasts, known), *program.leaves}
    lines = {
        leaf: (leaf.draw.source.file, leaf.draw.source.line) for leaf in program.leaves if leaf.draw
    }
    ends = {value for output in program.outputs for value in ends_of(output)}
    for node in program.nodes:
        if not inputs.issuperset(node.inputs) or not ends.isdisjoint(node.results):
            continue
        place = node.source.file, node.source.line
        drawn_here = known.isdisjoint(node.inputs) and place in map(lines.get, node.inputs)
        if drawn_here and (only_moves(node) or is_pointwise(node.op)):
            lines |= dict.fromkeys(node.results, place)
        elif not _is_only_use(node, program, fed, compared_eps):
            continue
        inputs.update(node.results)
    return inputs


def _is_only_use(node: Node, program: Program, fed: Fed, compared_eps: float) -> bool:
    """Whether this is a narrowing cast of an input that nothing uses in its wide form."""
    if not narrows(node):
        return False
    wide, narrow = node.inputs[-1], format_of(node.results[0].dtype)
    assert narrow is not None
    users = program.consumers[wide]
    return (
        (node.source.is_declared or narrow.eps <= compared_eps)
        and all(narrows(user) and user.results[0].dtype == node.results[0].dtype for user in users)
        and fed.get(wide, narrow) == narrow
    )


def _starting_at(inputs: set[Value], programs: list[Program]) -> list[Program]:
    marks = {value: Value(value.shape, value.dtype) for value in inputs}
    cut = [rewrite(program, moved=marks) for program in programs]
    used = {leaf for program in cut for leaf in program.leaves}
    needed = [value for value, mark in marks.items() if mark in used]
    for value, data in zip(needed, evaluate_as_recorded(Program(needed)), strict=True):
        is_literal = value.node is None and value.role == "constant" and value.size <= 1
        marks[value].data, marks[value].role = data, "constant" if is_literal else "input"
    return cut
