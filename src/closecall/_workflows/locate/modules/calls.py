"""Stand between a model and each call of a submodule."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch.nn import Module

from ...._core.tree import Path
from ...._program import compat
from ...._program.capture.recorder import Sources
from ...._program.ir import Op, Source


class ModuleCall(NamedTuple):
    """One call of a module."""

    module: str
    turn: int = 0


ROOT = ModuleCall("")
_PATCHING = threading.RLock()  # two threads would undo each other's patch


class Edge(NamedTuple):
    """A tensor that goes into a call or comes out of it, or a gradient of that call."""

    call: ModuleCall
    role: Literal["input", "output", "gradient"]
    path: Path


Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Interceptor(Protocol):
    def __call__(
        self, call: ModuleCall, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Any: ...


class ModuleNames:
    """Dotted names within `root`. A function's other modules are named as they are met."""

    def __init__(self, root: Module | None, is_open: bool) -> None:
        self._is_open = is_open
        self._names: dict[int, str] = {}
        self._roots = 0
        self.modules: dict[str, Module] = {}
        if root is not None:
            self._add(root)

    def of(self, module: Module, is_outermost: bool) -> str | None:
        if id(module) not in self._names and self._is_open and is_outermost:
            self._add(module)
        return self._names.get(id(module))

    def rename(self, names: dict[str, str]) -> None:
        self.modules = {names.get(name, name): each for name, each in self.modules.items()}
        self._names = {key: names.get(name, name) for key, name in self._names.items()}

    def _add(self, root: Module) -> None:
        prefix = f"{type(root).__name__}#{self._roots}" if self._roots else ""
        self._roots += 1
        for name, module in root.named_modules(prefix=prefix):
            self.modules[self._names.setdefault(id(module), name)] = module


@contextmanager
def intercepting(names: ModuleNames, interceptor: Interceptor) -> Iterator[None]:
    """A module's hooks count as its own code. Hooks of ours would change the path of some."""
    thread = threading.get_ident()
    turns: Counter[str] = Counter()
    depth = 0

    def run(original: Any, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal depth
        depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            depth -= 1

    def wrap(original: Any) -> Any:
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:
                return original(module, *args, **kwargs)
            is_recomputed = compat.is_in_backward()  # by a checkpoint
            if is_recomputed or not (name := names.of(module, is_outermost=not depth)):
                return run(original, module, args, kwargs)
            turns[name] += 1
            inside = partial(run, original, module)
            return interceptor(ModuleCall(name, turns[name] - 1), inside, args, kwargs)

        return call

    with _PATCHING, compat.module_calls_through(wrap):
        yield


class ModelSources(Sources):
    def __init__(self, names: ModuleNames) -> None:
        super().__init__()
        self._known = names
        self._forward: dict[int, Source] = {}  # by the number of the autograd node that it made

    def of(self, op: Op) -> Source:
        """PyTorch's own backward formulas have no line, and get that of their forward op."""
        source, node = super().of(op), compat.running_autograd_node()
        if node is None:
            source = source if source.file else _in_pytorch_module(source)
            self._forward.setdefault(compat.sequence_number(), source)
            return source
        made = self._forward.get(compat.sequence_number(node))
        if made is None or compat.is_custom_function(node):
            return replace(source, module=None)
        return replace(made, op=source.op)

    def _name(self, module: torch.nn.Module, root: torch.nn.Module) -> str | None:
        return self._known.of(module, is_outermost=False) or None


def _in_pytorch_module(source: Source) -> Source:
    """A model made only of PyTorch's own modules has no line of the user's."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__package__") == __package__:
        return source
    return replace(source, file=frame.f_code.co_filename, line=frame.f_lineno)
