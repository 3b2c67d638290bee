"""Which code is a test's own, and not the code that it tests."""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

import pytest


def own_code_of(item: pytest.Item) -> Callable[[CodeType], bool]:
    """The test function, the methods of its class, its fixtures, and what is nested in those.

    Another function in the same file may well be the kernel under test.
    """
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    functions = [each.func for stack in definitions.values() for each in stack]
    functions += [getattr(item, "function", None)]
    for cls in getattr(getattr(item, "cls", None), "__mro__", ()):
        functions += vars(cls).values()
    own = {each for code in map(_code_of, functions) if code for each in _with_nested(code)}
    # PyTorch's device tests are moved to a class of their own, and wrapped.
    file = str(item.path)
    return lambda code: (
        code in own or (code.co_filename == file and code.co_firstlineno in _lines_of_tests(file))
    )


def _code_of(function: Any) -> CodeType | None:
    with suppress(ValueError, AttributeError):
        return inspect.unwrap(function).__code__  # type: ignore[no-any-return]
    return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)


@cache
def _lines_of_tests(file: str) -> set[int]:
    """Those of the outermost functions and classes whose names start with "test"."""
    lines: set[int] = set()
    pending: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
    while pending:
        node = pending.pop()
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
        elif node.name.lower().startswith("test"):
            first = min(each.lineno for each in (node, *node.decorator_list))
            lines.update(range(first, (node.end_lineno or first) + 1))
    return lines
