"""Which narrowing casts a test has asked for: by autocast, or by casting a whole model."""

import inspect
import sys
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch

from ..._program import compat
from ..._program.capture.recorder import IsOwn
from .failure import is_array, user_frames
from .patching import Function, patch

_LAUNCHERS = ("__main__", "runpy")
_MODEL_CASTS = ("to", "half", "bfloat16", "type")


class DeclaredCasts:
    def __init__(self, is_own: IsOwn) -> None:
        self._is_own, self._is_casting_model = is_own, False
        self._blocks: list[tuple[torch.dtype | None, bool]] = []  # its dtype, and if it is a test's

    @property
    def is_declaring(self) -> bool:
        """Whether a cast that is made now was asked for, whatever code makes it."""
        return self._is_casting_model or self.autocast is not None

    @property
    def autocast(self) -> torch.dtype | None:
        """The dtype of an autocast that is on now, and that the test has asked for."""
        is_asked_for = any(dtype and is_tests for dtype, is_tests in self._blocks)
        return self._blocks[-1][0] if is_asked_for else None

    def follow(self, stack: ExitStack, test_file: str) -> None:
        patch(stack, torch.autocast, "__enter__", partial(self._entered, test_file))
        patch(stack, torch.autocast, "__exit__", self._left)
        for name in _MODEL_CASTS:
            patch(stack, torch.nn.Module, name, partial(self._model_cast, test_file))

    def _model_cast(self, test_file: str, cast: Function) -> Function:
        @wraps(cast)
        def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_casting_model or torch.compiler.is_compiling():
                return cast(model, *args, **kwargs)
            # A model's class may have a `to` of its own, as those of Transformers do.
            callers = (f for f in user_frames() if f.f_code.co_name not in _MODEL_CASTS)
            caller = next(callers, None)
            self._is_casting_model = caller is not None and (
                self._is_own(caller.f_code) or _is_factory(caller, test_file)
            )
            try:
                return cast(model, *args, **kwargs)
            finally:
                self._is_casting_model = False

        return wrapper

    def _entered(self, test_file: str, enter: Function) -> Function:
        def wrapper(block: Any) -> Any:
            if not torch.compiler.is_compiling():
                is_tests = _is_tests(_file_of_block(), test_file)
                self._blocks.append((compat.autocast_dtype(block), is_tests))
            return enter(block)

        return wrapper

    def _left(self, leave: Function) -> Function:
        def wrapper(block: Any, *args: Any) -> Any:
            if not torch.compiler.is_compiling():
                del self._blocks[-1:]
            return leave(block, *args)

        return wrapper


def _is_factory(frame: FrameType, test_file: str) -> bool:
    """A helper beside the test that builds a model. One that is given data may be the kernel."""
    code = frame.f_code
    given = (frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
    return _is_tests(code.co_filename, test_file) and not any(map(is_array, given))


def _is_tests(file: str, test_file: str) -> bool:
    return file == test_file or PurePath(file).name == "conftest.py"


def _file_of_block() -> str:
    caller = sys._getframe(2)
    if caller.f_code.co_name == "decorate_autocast":
        return str(getattr(getattr(caller.f_locals["func"], "__code__", None), "co_filename", ""))
    frames = list(user_frames())
    # A context manager that wraps autocast acts for whoever uses it. A fixture has no user.
    tests = (frame for frame in frames if frame.f_globals.get("__name__") not in _LAUNCHERS)
    plain = (frame for frame in tests if not frame.f_code.co_flags & inspect.CO_GENERATOR)
    return next((frame.f_code.co_filename for frame in [*plain, *frames]), "")
