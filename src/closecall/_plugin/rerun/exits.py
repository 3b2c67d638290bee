"""Hear data leave PyTorch, which no ATen op announces.

A function mode would hear it too. But it changes what torch.compile builds and switches off fused
fast paths, and the second run must be like the first.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..._core.tree import instances
from ..._program import compat
from .patching import Function, patch, rebind
from .recording import Recording

Current = Callable[[], Recording | None]  # None while nothing is being recorded

# PyTorch reads data pointers for its own ends, as in deepcopy. These hand them on.
_HANDS_OVER = ("__array__", "__cuda_array_interface__")
_EXPORTERS = (("torch.onnx", "export"), ("torch.export", "export"), ("torch.jit", "freeze"))


def watch_exits(stack: ExitStack, current: Current) -> None:
    for name in ("numpy", "data_ptr", "__dlpack__", "tolist"):
        patch(stack, Tensor, name, lambda method: _exit(method, current))
    if graph := compat.inductor_graph_class():
        patch(stack, graph, "__call__", lambda run: _compiled(run, current))


def spare_exporters(stack: ExitStack, paused: Callable[[], AbstractContextManager[None]]) -> None:
    """They trace a model themselves, and what they give runs outside PyTorch."""

    def unrecorded(export: Function) -> Function:
        @wraps(export)
        def call(*args: Any, **kwargs: Any) -> Any:
            with paused():
                return export(*args, **kwargs)

        return call

    found = [getattr(sys.modules.get(module), name, None) for module, name in _EXPORTERS]
    rebind(stack, {export: unrecorded(export) for export in found if export})


def _exit(method: Function, current: Current) -> Function:
    name = method.__name__

    @wraps(method)
    def leave(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (recording := current()) is None:
            return method(tensor, *args, **kwargs)
        caller = sys._getframe(1)
        is_internal = caller.f_globals.get("__name__", "").startswith("torch.")
        if name == "data_ptr" and is_internal and caller.f_code.co_name not in _HANDS_OVER:
            return method(tensor, *args, **kwargs)
        if kwargs.get("force"):  # these steps must be on the tape
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        with compat.no_dispatch_modes():
            result = method(tensor, *args, **kwargs)
            value = recording.read_out(tensor) if name == "tolist" else recording.expose(tensor)
            if value is not None and name != "data_ptr":
                recording.copies.note(tensor.detach(), value)
        return result

    return leave


def _compiled(run: Function, current: Current) -> Function:
    def call(graph: Any, inputs: Any) -> Any:
        if (recording := current()) is None:
            return run(graph, inputs)
        return recording.opaque_call(instances(inputs, Tensor), lambda: run(graph, inputs))

    return call
