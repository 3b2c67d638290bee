"""Which line of the user's code, in which module, is running an op."""

import sys
from pathlib import Path
from typing import Any

import torch

from .program import Op, Source, op_name

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Sources:
    """Reads the call stack. Hooks would change the path that some modules take."""

    def __init__(self) -> None:
        self._names: dict[int, dict[int, str]] = {}
        self._roots: list[torch.nn.Module] = []  # kept alive, so that their ids stay theirs

    def of(self, op: Op) -> Source:
        frame: Any = sys._getframe(1)
        file = line = None
        calls = []
        while frame is not None and frame.f_code.co_name != "run_reference":
            code = frame.f_code
            if code is _MODULE_CALL:
                calls.append(frame)
            elif file is None and not code.co_filename.startswith(_LIBRARY_FOLDERS):
                file, line = code.co_filename, frame.f_lineno
            frame = frame.f_back
        if frame is None or not calls:
            return Source(op_name(op), file, line)
        inner, outer = (calls[end].f_locals["self"] for end in (0, -1))
        return Source(op_name(op), file, line, self._name(inner, outer))

    def _name(self, module: torch.nn.Module, root: torch.nn.Module) -> str | None:
        if id(root) not in self._names:
            self._roots.append(root)
            self._names[id(root)] = {id(each): name for name, each in root.named_modules()}
        return self._names[id(root)].get(id(module)) or None
