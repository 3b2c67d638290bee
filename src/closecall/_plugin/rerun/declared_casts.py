"""Which narrowing casts a test has asked for: those in its own code, and its autocast blocks."""

import inspect
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import PurePath
from typing import Any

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
