"""What a statement asserts: a figure and its limit, or else only a flag."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ...._analysis.tolerance.metric import Threshold
from ..failure import fails_outright, is_array, leaves_early
from .steps import StatementRun
from .terms import Term, TermGraph

_SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_UNITTEST = {
    "assertLess": ast.Lt,
    "assertLessEqual": ast.LtE,
    "assertGreater": ast.Gt,
    "assertGreaterEqual": ast.GtE,
    "assertEqual": ast.Eq,
}


@dataclass(frozen=True)
class Reading:
    """One way to understand a condition."""

    figure: Term
    threshold: Threshold


@dataclass(frozen=True)
class Condition:
    step: StatementRun
    readings: list[Reading]  # the most telling first


def asserted_by(step: StatementRun, graph: TermGraph) -> Iterator[Condition]:
    """Of an assertion, or of an `if` that guards a `raise`."""
    match step.statement:
        case ast.Assert(test):
            yield from _split(test, True, step, graph)
        case ast.If(test, body) if fails_outright(body[-1]):
            yield from _split(test, False, step, graph)
        case ast.If(test, _, [*_, last]) if fails_outright(last):
            yield from _split(test, True, step, graph)
        case ast.Expr(ast.Call(ast.Attribute(_, "assertTrue" | "assertFalse" as name), [test, *_])):
            yield from _split(test, name == "assertTrue", step, graph)
        case ast.Expr(ast.Call(ast.Attribute(_, name), [left, right, *_])) if name in _UNITTEST:
            yield from _split(ast.Compare(left, [_UNITTEST[name]()], [right]), True, step, graph)


def behind_failure(step: StatementRun, graph: TermGraph) -> Iterator[list[Condition]]:
    """What may have made this statement raise, the likeliest first."""
    if fails_outright(step.statement):
        leaving = (each for each in step.log.branches.values() if leaves_early(each.statement))
        for branch in [*_guards(step), *sorted(leaving, key=lambda each: -each.serial)]:
            yield list(_other_way(branch, graph))
            yield _guards_behind(branch, graph)
        return
    yield list(asserted_by(step, graph))
    yield _guards_behind(step, graph)
    if isinstance(step.statement, ast.Expr) and isinstance(step.statement.value, ast.Call):
        with suppress(Exception):  # the user's code, in a state that has moved on
            flag = graph.succeeds(step.statement.value, step)
            yield [Condition(step, [Reading(flag, Threshold.flag(True))])]


def _guards(step: StatementRun) -> Iterator[StatementRun]:
    while step.guard:
        yield (step := step.guard)


def _other_way(branch: StatementRun, graph: TermGraph) -> Iterator[Condition]:
    assert isinstance(branch.statement, ast.If)
    return _split(branch.statement.test, not branch.is_taken, branch, graph)


def _guards_behind(step: StatementRun, graph: TermGraph) -> list[Condition]:
    """As in `if error > limit: failures.append(name)`, or `return False`."""
    seen, pending = {step: None}, [step]
    while pending:
        each = pending.pop()
        earlier = [each.origins[name] for name in each.origins if not is_array(each.held.get(name))]
        earlier += (call.step for call in each.calls if call.step and not is_array(call.value))
        pending += (source for source in earlier if source not in seen)
        seen |= dict.fromkeys(earlier)
    guards = dict.fromkeys(each.guard for each in seen if each.guard and each is not step)
    return [condition for guard in guards for condition in _other_way(guard, graph)]


def _split(
    test: ast.expr, wanted: bool, step: StatementRun, graph: TermGraph
) -> Iterator[Condition]:
    with suppress(Exception):  # the user's code, in a state that has moved on
        for term, is_wanted in _parts(graph.of(test, step), wanted):
            yield Condition(step, list(_readings(term, is_wanted)))


def _parts(term: Term, wanted: bool) -> Iterator[tuple[Term, bool]]:
    """The conditions that `and`, `or`, `not`, `all` and `any` have joined."""
    formula = term.formula if term.size <= 1 or "bool" in str(term.value.dtype) else None
    match formula and formula.node:
        case ast.UnaryOp(ast.Not()):
            wanted = not wanted
        case ast.BoolOp() | ast.Name():
            pass
        case ast.List() if isinstance(term.value, list):
            pass
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in (
            ("bool", "item", "all") if wanted else ("bool", "item", "any")
        ):
            pass
        case _:
            formula = None
    if formula is None:
        yield term, wanted
    for part in formula.inputs if formula else ():
        yield from _parts(part, wanted)


def _readings(term: Term, wanted: bool) -> Iterator[Reading]:
    formula = term.formula
    if formula and isinstance(node := formula.node, ast.Compare):
        inputs = {f"_{index}": each for index, each in enumerate(formula.inputs)}
        operands = [node.left, *node.comparators]
        terms = [inputs.get(getattr(each, "id", "")) for each in operands]
        values = [
            _number(found.value if found else getattr(each, "value", None))
            for each, found in zip(operands, terms, strict=True)
        ]
        symbols = [(i, _SYMBOLS[type(op)]) for i, op in enumerate(node.ops) if type(op) in _SYMBOLS]
        for i, symbol in symbols:
            for own, other, facing in ((i, i + 1, symbol), (i + 1, i, _MIRRORED[symbol])):
                if (figure := terms[own]) and (limit := values[other]) is not None:
                    yield Reading(figure, Threshold(facing, limit, wanted))
    if not wanted and _number(term.value) is not None:  # as in `if mismatches:`
        yield Reading(term, Threshold("==", 0.0))
    yield Reading(term, Threshold.flag(wanted))


def _number(value: Any) -> float | None:
    if is_array(value) and not any(length != 1 for length in value.shape):
        value = value.item()
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None
