"""Import the back end, and see what that did: the files that it read, and the kernels it set."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...._core.errors import InputError
from ...._program import compat
from ...backends import Backend, backend_named

# The dispatch keys whose kernels also serve CPU tensors, and so the reference.
_CPU_KEYS = ("CPU", "AutogradCPU", "Autograd")  # and those that start with Composite


@dataclass(frozen=True)
class Loaded:
    backend: Backend | None
    build: str  # it changes when PyTorch is rebuilt, or any module of the back end is edited
    overrides: list[tuple[tuple[Any, ...], dict[str, Any]]]  # arguments for Library.impl

    @classmethod
    def of(cls, name: str | None) -> "Loaded":
        """Overrides of CPU kernels are held back, or they would be their own reference."""
        overrides = []
        register: Any = torch.library.Library.impl

        def hold_back(library: Any, op: Any, fn: Any, dispatch_key: str = "", **more: Any) -> None:
            key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
            if library.ns == "aten" and (key in _CPU_KEYS or key.startswith("Composite")):
                overrides.append(((op, fn, key), more))
            else:
                register(library, op, fn, dispatch_key, **more)

        if name == "inductor" and os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            raise InputError("TORCHDYNAMO_DISABLE is set, so inductor would compile nothing")
        before = set(sys.modules)
        with mock.patch.object(torch.library.Library, "impl", hold_back):
            backend = backend_named(name) if name else None
        modules = [sys.modules[each] for each in sorted(set(sys.modules) - before)]
        return cls(backend, _build(modules), overrides)

    @contextmanager
    def overriding(self) -> Iterator[None]:
        with compat.scoped_library("aten", "IMPL") as library:
            for args, kwargs in self.overrides:
                library.impl(*args, **kwargs)
            yield


def _build(modules: list[Any]) -> str:
    names = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    files = [*sorted((Path(torch.__file__).parent / "lib").glob("*torch*"))]
    files += [Path(name) for name in names if isinstance(name, str)]
    stamps = [(file.name, file.stat().st_mtime_ns) for file in files if file.exists()]
    return hashlib.sha256(repr([torch.__version__, stamps]).encode()).hexdigest()
