"""The values behind an assertion, as a graph that can be run again with other arrays put in."""

import ast
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from ..failure import digest, is_array, names_in
from .steps import Returned, StatementRun, changed_in_place, is_atomic

# Budget: a comprehension with more turns than this goes over elements, and not over results.
_MAX_TURNS = 64
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp)
_OWN_SCOPE = (*_COMPREHENSIONS, ast.DictComp, ast.Lambda)


@dataclass(frozen=True)
class Formula:
    """One operation. In `node`, the inputs are named `_0`, `_1` and so on."""

    node: ast.AST
    inputs: list["Term"]
    run: Callable[..., Any]
    calls_user_code: bool = False


@dataclass(eq=False)
class Term:
    text: str
    value: Any  # as the test had it
    moment: tuple[int, int]  # later than that of any input
    _define: Callable[[], Formula | None] | None = field(default=None, repr=False)
    _formula: Formula | None = field(default=None, repr=False)

    @property
    def formula(self) -> Formula | None:
        """None if it is not known where the value came from."""
        if define := self._define:
            self._define = None
            with suppress(Exception):  # the user's code, in a state that has moved on
                self._formula = define()
        return self._formula

    @property
    def size(self) -> int:
        """0 if it is no array."""
        return math.prod(self.value.shape) if is_array(self.value) else 0


def evaluate(term: Term, given: Mapping[Term, Any], followed: set[Term]) -> Any:
    """With other values for some terms. Only the `followed` ones are computed again."""
    changed, same = dict(given), set[Term]()

    def visit(each: Term) -> Any:
        if each not in changed and each not in same:
            formula = each.formula if each in followed else None
            values = [visit(source) for source in formula.inputs] if formula else []
            if formula and any(source in changed for source in formula.inputs):
                changed[each] = formula.run(*values)
            else:
                same.add(each)
        return changed.get(each, each.value)

    return visit(term)


class TermGraph:
    """Makes each term once. What a Python function returned is taken from the log, so that a
    kernel which is called inside an assertion does not run again."""

    def __init__(self) -> None:
        self._known: dict[object, Term] = {}
        self._order = itertools.count()

    def of(self, node: ast.expr, step: StatementRun) -> Term:
        if isinstance(node, ast.NamedExpr):
            return self.of(node.value, step)
        if isinstance(node, ast.Name):
            return self._variable(node.id, step)
        sources = [(name, self._key(name, step)) for name in names_in(node, ast.Load)]
        key = ast.dump(node), *sources
        if key not in self._known:
            self._known[key] = self._expression(node, step)
        return self._known[key]

    def succeeds(self, call: ast.expr, step: StatementRun) -> Term:
        """The flag that a call, which has raised, does not."""
        formula = self._operation(call, step)

        def run(*values: Any) -> bool:
            try:
                formula.run(*values)
            except (AssertionError, ValueError, RuntimeError):
                return False
            return True

        moment = step.serial, next(self._order)
        return Term(ast.unparse(call), False, moment, None, replace(formula, run=run))

    def _key(self, name: str, step: StatementRun) -> object:
        origin = step.origins.get(name)
        return (origin, name) if origin else id(_value_of(name, step))

    def _variable(self, name: str, step: StatementRun) -> Term:
        if (key := self._key(name, step)) not in self._known:
            origin = step.origins.get(name)
            define = partial(self._written, name, origin) if origin else None
            moment = (origin.serial if origin else -1), 2**62
            self._known[key] = Term(name, _value_of(name, step), moment, define)
        return self._known[key]

    def _expression(self, node: ast.expr, step: StatementRun) -> Term:
        text, define = ast.unparse(node), partial(self._formula, node, step)
        if returned := _returned_by(node, step):
            return Term(text, returned.value, (step.serial, next(self._order)), define)
        formula = define()
        before = [digest(each) for each in step.held.values()] if formula.calls_user_code else None
        value = formula.run(*(each.value for each in formula.inputs))
        if before and repr(before) != repr([digest(each) for each in step.held.values()]):
            raise ValueError("it works in place, so a second call gives another result")
        return Term(text, value, (step.serial, next(self._order)), None, formula)

    def _written(self, name: str, step: StatementRun) -> Formula | None:
        statement = step.statement
        if step.is_loss:
            return None
        if changed_in_place(statement) == name:
            return self._in_place(name, step)
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return self._part(name, target, value, step)
        return None

    def _part(
        self, name: str, target: ast.expr, value: ast.expr, step: StatementRun
    ) -> Formula | None:
        if isinstance(target, ast.Name):
            return self._formula(value, step) if target.id == name else None
        if not isinstance(target, ast.Tuple | ast.List):
            return None
        index = [ast.unparse(each) for each in target.elts].index(name)
        if (returned := _returned_by(value, step)) and returned.step:
            value, step = returned.step.statement.value, returned.step  # type: ignore[attr-defined]
        if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
            return self._formula(value.elts[index], step)
        whole = self._operation(value, step)
        return replace(whole, run=lambda *values: list(whole.run(*values))[index])

    def _formula(self, node: ast.expr, step: StatementRun) -> Formula:
        if (returned := _returned_by(node, step)) and returned.step:
            inner = returned.step.statement.value  # type: ignore[attr-defined]
            return replace(self._formula(inner, returned.step), calls_user_code=True)
        if isinstance(node, _COMPREHENSIONS) and (turns := self._turns(node, step)):
            return Formula(ast.List([], ast.Load()), turns, lambda *values: list(values))
        if isinstance(node, ast.Name):
            return Formula(ast.Name("_0", ast.Load()), [self.of(node, step)], lambda value: value)
        return self._operation(node, step)

    def _turns(
        self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp, step: StatementRun
    ) -> list[Term]:
        names = [name for each in node.generators for name in names_in(each.target, ast.Store)]
        row = ast.Tuple([ast.Name(name, ast.Load()) for name in names], ast.Load())
        rows = _run(ast.GeneratorExp(row, node.generators), step, step.held)
        if len(rows := list(itertools.islice(rows, _MAX_TURNS + 1))) > _MAX_TURNS:
            return []
        origins = {name: each for name, each in step.origins.items() if name not in names}
        turns = (step.held | dict(zip(names, each, strict=True)) for each in rows)
        return [
            self.of(node.elt, replace(step, held=held, origins=origins, calls=[])) for held in turns
        ]

    def _operation(self, node: ast.expr, step: StatementRun) -> Formula:
        if isinstance(node, ast.Call) and _is_in_place(node) and _root(node.func) in step.held:
            raise ValueError("its operand has been overwritten")
        inputs: list[Term] = []
        template = self._with_inputs_named(node, step, inputs)
        code = _compiled(ast.Expression(template), "eval")
        return Formula(
            template,
            inputs,
            lambda *values: eval(code, _scope(step, step.held, values)),
            isinstance(node, ast.Call) and _is_users(_callee(node, step)),
        )

    def _in_place(self, name: str, step: StatementRun) -> Formula:
        inputs = [self._variable(name, step)]
        template = self._with_inputs_named(step.statement, step, inputs, name)
        code = _compiled(ast.Module([template], []), "exec")

        def run(target: Any, *others: Any) -> Any:
            own = target.clone() if hasattr(target, "detach") else copy(target)
            exec(code, scope := _scope(step, step.held | {name: own}, (own, *others)))
            return scope[name]

        return Formula(template, inputs, run)

    def _with_inputs_named(
        self, node: Any, step: StatementRun, inputs: list[Term], target: str | None = None
    ) -> Any:
        """A copy of the node, in which each operand is a name for a term added to `inputs`."""
        if isinstance(node, _OWN_SCOPE):
            return self._with_variables_named(node, step, inputs)

        def operand(child: Any) -> Any:
            if isinstance(child, list):
                return [operand(each) for item in child for each in _unpacked(item, step)]
            if not isinstance(child, ast.AST) or isinstance(child, ast.Constant):
                return child
            if isinstance(child, ast.Name) and (child.id == target or _is_code(child.id, step)):
                return child
            is_callee = isinstance(node, ast.Call) and child is node.func
            is_whole = isinstance(node, ast.Expr) or isinstance(child, ast.Starred)
            is_stored = isinstance(getattr(child, "ctx", None), ast.Store)
            if not isinstance(child, ast.expr) or is_whole or is_stored:
                return self._with_inputs_named(child, step, inputs, target)
            if is_callee and isinstance(child, ast.Attribute):
                return self._with_inputs_named(child, step, inputs, target)
            try:
                inputs.append(self.of(child, step))
            except Exception:
                if not isinstance(node, ast.BoolOp | ast.IfExp):
                    raise
                return child  # a branch that was not taken
            return ast.Name(f"_{len(inputs) - 1}", ast.Load())

        made = copy(node)
        for name, child in ast.iter_fields(node):
            setattr(made, name, operand(child))
        return made

    def _with_variables_named(
        self, node: ast.expr, step: StatementRun, inputs: list[Term]
    ) -> ast.expr:
        own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        own.update(names_in(node, ast.Store))
        made = deepcopy(node)
        for each in ast.walk(made):
            if isinstance(each, ast.Name) and each.id in step.held and each.id not in own:
                inputs.append(self._variable(each.id, step))
                each.id = f"_{len(inputs) - 1}"
        return made


def _compiled(tree: ast.Expression | ast.Module, mode: str) -> CodeType:
    code: CodeType = compile(ast.fix_missing_locations(tree), "<closecall>", mode)
    return code


def _scope(
    step: StatementRun, held: dict[str, Any], values: tuple[Any, ...] = ()
) -> dict[str, Any]:
    return step.log.names | held | {f"_{index}": value for index, value in enumerate(values)}


def _run(node: ast.expr, step: StatementRun, held: dict[str, Any]) -> Any:
    return eval(_compiled(ast.Expression(node), "eval"), _scope(step, held))


def _unpacked(node: Any, step: StatementRun) -> list[Any]:
    """`*pair` as `pair[0], pair[1]`."""
    if isinstance(node, ast.Starred) and isinstance(node.value, ast.Name):
        items = step.held.get(node.value.id)
        if isinstance(items, list | tuple):
            return [
                ast.Subscript(node.value, ast.Constant(i), ast.Load()) for i in range(len(items))
            ]
    return [node]


def _value_of(name: str, step: StatementRun) -> Any:
    return step.held[name] if name in step.held else step.log.names.get(name)


def _is_code(name: str, step: StatementRun) -> bool:
    """A module, a function or a built-in, which is no operand."""
    value = _value_of(name, step)
    return value is None or callable(value) or isinstance(value, ModuleType)


def _root(node: ast.expr) -> str | None:
    """`a` in `a.b.c`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_in_place(call: ast.Call) -> bool:
    name = getattr(call.func, "attr", "")
    return name.endswith("_") and not name.endswith("__")


def _callee(call: ast.Call, step: StatementRun) -> Any:
    """None for a method of a computed value, such as `(a - b).norm`."""
    with suppress(Exception):
        return _run(call.func, step, step.held) if _root(call.func) else None
    return None


def _is_users(callee: Any) -> bool:
    owner = getattr(callee, "__self__", None)
    if callee is None or is_array(owner):
        return False
    module = (
        owner.__name__ if isinstance(owner, ModuleType) else getattr(callee, "__module__", None)
    )
    return not is_atomic(module) or hasattr(callee, "forward")


def _code_of(callee: Any) -> CodeType | None:
    function = getattr(callee, "func", callee) if isinstance(callee, partial) else callee
    if callable(function) and not hasattr(function, "__code__"):  # such as a module
        function = type(function).__call__
    return getattr(function, "__code__", None)


def _returned_by(node: ast.expr, step: StatementRun) -> Returned | None:
    if not isinstance(node, ast.Call) or not (code := _code_of(_callee(node, step))):
        return None
    written = [each for each in _calls(step.statement) if _code_of(_callee(each, step)) is code]
    made = [each for each in step.calls if each.code is code]
    # Fewer were made if an `and` was cut short, or the statement raised before its message.
    return dict(zip(written, made, strict=False)).get(node) if len(made) <= len(written) else None


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    """In the order in which they end."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, *_OWN_SCOPE)):
            yield from _calls(child)
    if isinstance(node, ast.Call):
        yield node
