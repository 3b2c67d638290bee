"""Which narrowing casts a test has asked for: those in its own code, and its autocast blocks."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import PurePath
from types import CodeType
from typing import Any

import pytest
import torch

from ..._program import compat
from .failure import user_frames
from .patching import Function, patch

_LAUNCHERS = ("__main__", "runpy")


class Autocasts:
    def __init__(self) -> None:
        self._blocks: list[tuple[torch.dtype | None, bool]] = []  # its dtype, and if it is a test's

    @property
    def declared(self) -> torch.dtype | None:
        """The dtype of an autocast that is on now, and that the test has asked for."""
        is_asked_for = any(dtype and is_tests for dtype, is_tests in self._blocks)
        return self._blocks[-1][0] if is_asked_for else None

    def follow(self, stack: ExitStack, test_file: str) -> None:
        patch(stack, torch.autocast, "__enter__", partial(self._entered, test_file))
        patch(stack, torch.autocast, "__exit__", self._left)

    def _entered(self, test_file: str, enter: Function) -> Function:
        def wrapper(block: Any) -> Any:
            if not torch.compiler.is_compiling():
                file = _file_of_block()
                is_tests = file == test_file or PurePath(file).name == "conftest.py"
                self._blocks.append((compat.autocast_dtype(block), is_tests))
            return enter(block)

        return wrapper

    def _left(self, leave: Function) -> Function:
        def wrapper(block: Any, *args: Any) -> Any:
            if not torch.compiler.is_compiling():
                del self._blocks[-1:]
            return leave(block, *args)

        return wrapper


def _file_of_block() -> str:
    caller = sys._getframe(2)
    if caller.f_code.co_name == "decorate_autocast":
        return str(getattr(getattr(caller.f_locals["func"], "__code__", None), "co_filename", ""))
    frames = list(user_frames())
    # A context manager that wraps autocast acts for whoever uses it. A fixture has no user.
    tests = (frame for frame in frames if frame.f_globals.get("__name__") not in _LAUNCHERS)
    plain = (frame for frame in tests if not frame.f_code.co_flags & inspect.CO_GENERATOR)
    return next((frame.f_code.co_filename for frame in [*plain, *frames]), "")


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
