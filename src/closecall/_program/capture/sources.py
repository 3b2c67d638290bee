"""Which line of the user's code, in which module, is running an op."""

import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from .. import compat
from ..ir import Op, Source, op_name

IsOwn = Callable[[CodeType], bool]  # whether this is a test's own code

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
# No user code lies beyond these: our own entry, and those by which pytest runs a test.
_ENTRIES = ("run_reference", "pytest_pyfunc_call", "call_fixture_func", "pytest_runtest_call")
_MODULE_CALL = compat.MODULE_CALL.__code__


class Sources:
    """Reads the call stack. Hooks would change the path that some modules take."""

    def __init__(self, is_own: IsOwn | None = None) -> None:
        self._is_own = is_own
        self._names: dict[int, dict[int, str]] = {}

    def of(self, op: Op) -> Source:
        frame: Any = sys._getframe(1)
        user, calls = None, []
        while frame is not None and frame.f_code.co_name not in _ENTRIES:
            if frame.f_code is _MODULE_CALL:
                calls.append(frame)
            elif user is None and not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
                user = frame
            frame = frame.f_back
        module = self._name(*(calls[end].f_locals["self"] for end in (0, -1))) if calls else None
        if user is None:
            return Source(op_name(op), module=module)
        is_declared = self._is_own is not None and self._is_own(user.f_code)
        file, line = user.f_code.co_filename, user.f_lineno
        return Source(op_name(op), file, line, module, is_declared=is_declared)

    def _name(self, module: torch.nn.Module, root: torch.nn.Module) -> str | None:
        if id(root) not in self._names:
            self._names[id(root)] = {id(each): name for name, each in root.named_modules()}
            weakref.finalize(root, self._names.pop, id(root), None)  # its id may be reused
        return self._names[id(root)].get(id(module)) or None
