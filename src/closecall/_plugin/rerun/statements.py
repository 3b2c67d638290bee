"""Read the source around a failed statement, to see which lines fed it."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache

_Code = ast.stmt | ast.expr


def lines_behind(file: str, line: int) -> set[int]:
    return {n for each in _behind(file, line) for n in _lines(each)}


def code_behind(file: str, line: int) -> str:
    return "\n".join(map(ast.unparse, _behind(file, line)))


def is_assertion(file: str, line: int) -> bool:
    """Whether a comparison in this statement ends the test if it fails, and is not just kept."""
    statement = next(reversed(_around(file, line)), None)
    if statement is None or any(isinstance(node, ast.ListComp) for node in ast.walk(statement)):
        return False
    return isinstance(statement, ast.Assert | ast.Expr) and not _written(statement)


def fails_outright(file: str, line: int) -> bool:
    """Whether the statement tests nothing itself: a `raise`, a `fail(...)` or `assert False`."""
    statement = next(reversed(_around(file, line)), None)
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).endswith("fail")
    return statement is None or isinstance(statement, ast.Raise | ast.With)


def _behind(file: str, line: int) -> list[_Code]:
    """The statement, the conditions that led to it, and the assignments that those read."""
    if not (around := _around(file, line)):
        return []
    statement = around[-1]
    scope = next((each for each in around[::-1] if isinstance(each, ast.FunctionDef)), around[0])
    earlier = [
        each for each in ast.walk(scope) if isinstance(each, ast.stmt) and each.lineno < line
    ]
    found: list[_Code] = [statement.test if isinstance(statement, ast.Assert) else statement]
    if fails_outright(file, line):
        found = [*[each.test for each in around[:-1] if isinstance(each, ast.If)][-1:]]
        found += [each.test for each in earlier if isinstance(each, ast.If) and _leaves(each)]
    names = {name for each in found for name in _names(each, ast.Load)}
    for each in sorted(earlier, key=lambda each: -each.lineno):
        if written := _written(each) & names:
            found.append(each)
            names = names - written | set(_names(each, ast.Load))
    return found


def _leaves(condition: ast.If) -> bool:
    """As in `if allclose(a, b): return`."""
    return isinstance(condition.body[-1], ast.Return | ast.Continue)


def _written(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            return set(_names(statement, ast.Store))
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
            return {name}
    return set()


def _names(tree: ast.AST, use: type) -> Iterator[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return (name.id for name in names if isinstance(name.ctx, use))


def _lines(code: _Code) -> range:
    return range(code.lineno, (code.end_lineno or code.lineno) + 1)


def _around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, outermost first."""
    return [each for each in _statements(file) if line in _lines(each)]


@lru_cache(maxsize=8)
def _statements(file: str) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it was edited meanwhile
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
