"""What counts as the test's own code, in which a narrowing cast is meant."""

import inspect
from collections.abc import Callable
from contextlib import suppress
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
    roots = {_root(code) for code in map(_code_of, functions) if code}

    def is_own(code: CodeType) -> bool:
        # PyTorch's device tests are moved to a class of their own, and wrapped.
        is_a_test = code.co_filename == str(item.path) and _root(code)[1].lower().startswith("test")
        return is_a_test or _root(code) in roots

    return is_own


def _code_of(function: Any) -> CodeType | None:
    with suppress(ValueError, AttributeError):
        return inspect.unwrap(function).__code__  # type: ignore[no-any-return]
    return None


def _root(code: CodeType) -> tuple[str, str]:
    return code.co_filename, code.co_qualname.partition(".")[0]
