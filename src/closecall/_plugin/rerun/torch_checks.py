"""Intercept PyTorch's comparisons, and the calls by which data leaves PyTorch."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import PurePath
from types import FrameType
from typing import Any

import pytest
import torch
from torch import Tensor

from ..._arrays.compare.pair import wrong_shape
from ..._core.finding import Finding
from ..._core.tree import instances, label
from ..._program import compat
from ..._program.ir import Op, argument, op_name
from ..._program.settings import settings_kept
from ..._workflows.pair.comparison import Operand
from .declared_casts import DeclaredCasts
from .failure import user_frames
from .listener import Listener
from .own_code import own_code_of
from .patching import Function, patch, rebind
from .recording import Recording

_comparison = compat.comparisons()
_SIZES = ("abs", "linalg_vector_norm")
_CHECKING = re.compile(r"test|check|assert|compar|close|err|diff", re.I)
# PyTorch reads data pointers for its own ends, as in deepcopy. These hand them on.
_HANDS_OVER = ("__array__", "__cuda_array_interface__")
_EXPORTERS = (("torch.onnx", "export"), ("torch.export", "export"), ("torch.jit", "freeze"))


def install(stack: ExitStack, listener: Listener) -> None:
    # Every one of torch's assertions ends in these, however it was imported.
    for pair in (_comparison.TensorLikePair, _comparison.NumberPair):
        patch(stack, pair, "compare", partial(_pair_compare, listener))
    patch(stack, Tensor, "isclose", partial(_isclose, listener))
    rebind(stack, {torch.isclose: _isclose(listener, torch.isclose)})
    # No ATen op announces that data leaves. A function mode would see it, but changes what
    # torch.compile builds and switches off fused fast paths, and both runs must be alike.
    for name in ("numpy", "data_ptr", "__dlpack__", "tolist"):
        patch(stack, Tensor, name, partial(_exit, listener))
    if graph := compat.inductor_graph_class():
        patch(stack, graph, "__call__", partial(_compiled, listener))
    found = [getattr(sys.modules.get(module), name, None) for module, name in _EXPORTERS]
    rebind(stack, {export: _unrecorded(listener, export) for export in found if export})


@contextmanager
def recording(listener: Listener, item: pytest.Item) -> Iterator[Recording]:
    with ExitStack() as stack:
        stack.enter_context(settings_kept())
        (casts := DeclaredCasts(is_own := own_code_of(item))).follow(stack, str(item.path))
        recording = Recording(is_own, _OpObserver(listener), casts)
        stack.enter_context(compat.entered_for_good(recording))  # a test may be interrupted
        yield recording


def _pair_compare(listener: Listener, compare: Function) -> Function:
    def wrapper(pair: Any) -> None:
        __tracebackhide__ = True
        if not listener.is_listening:
            compare(pair)
            return
        values, call = (pair.actual, pair.expected), sys._getframe(1)
        how = {"rtol": pair.rtol, "atol": pair.atol, "equal_nan": bool(pair.equal_nan)}
        how["output"] = label(tuple(i if isinstance(i, int) else str(i) for i in pair.id))
        try:
            with listener.paused():
                compare(pair)
        except _comparison.ErrorMeta as failure:
            if finding := _not_about_values(failure.msg, *values):
                listener.mismatched(finding, values[0], call)
            else:
                listener.compared(values, False, call, **how)
            raise
        listener.compared(values, True, call, **how)

    return wrapper


def _not_about_values(message: str, actual: Any, expected: Any) -> Finding | None:
    if message.startswith("The values for attribute 'shape'"):
        return wrong_shape(tuple(actual.shape), tuple(expected.shape))
    if message.startswith(("The values for attribute", "The number of specified", "Sparse")):
        return Finding(
            "undecided", None, "not_about_values", {"reason": message.partition("\n")[0]}
        )
    return None


def _isclose(listener: Listener, isclose: Function) -> Function:
    def wrapper(
        input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Any:
        result = isclose(input, other, rtol, atol, equal_nan)
        if not torch.compiler.is_compiling() and listener.current():
            with listener.catching_errors():
                how = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}
                listener.compared((input, other), bool(result.all()), **how)
        return result

    return wrapper


class _OpObserver:
    """Sees the comparisons that are ATen ops."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._difference: tuple[Tensor, tuple[Operand, Operand]] | None = None

    def __call__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        listener, name = self._listener, op_name(op)
        if name == "allclose":
            how = {key: argument(op, args, kwargs, key) for key in ("rtol", "atol", "equal_nan")}
            listener.compared((args[0], args[1]), result, **how)
        elif name == "equal" and args[0].shape == args[1].shape and not _is_flag(args[0]):
            listener.compared((args[0], args[1]), result, rtol=0.0, atol=0.0, equal_nan=False)
        elif name == "sub" and listener.on_pass is None and _are_two_results(args, kwargs):
            self._difference = None
            if _is_checking(next(user_frames(), None)):
                with listener.catching_errors():
                    self._difference = result, listener.operands((args[0], args[1]))
        elif name in _SIZES and self._difference and self._difference[0].is_set_to(args[0]):
            with listener.catching_errors():
                operands, self._difference = self._difference[1], None
                check = listener.check_of(operands, None, equal_nan=False)
                listener.guesses.append(check)


def _is_flag(tensor: Tensor) -> bool:
    """PyTorch's own ops read a condition by comparing it with True."""
    return tensor.dtype is torch.bool and not tensor.ndim


def _is_checking(frame: FrameType | None) -> bool:
    """A model's own differences, as in a loss, are no comparison."""
    if frame is None:
        return False
    code = frame.f_code
    return bool(_CHECKING.search(f"{PurePath(code.co_filename).name} {code.co_name}"))


def _are_two_results(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_pair = not kwargs and all(isinstance(each, Tensor) for each in args)
    return is_pair and args[0].shape == args[1].shape and args[0].is_floating_point()


def _unrecorded(listener: Listener, export: Function) -> Function:
    """An exporter traces a model itself, and what it gives runs outside PyTorch."""

    @wraps(export)
    def call(*args: Any, **kwargs: Any) -> Any:
        with listener.paused():
            return export(*args, **kwargs)

    return call


def _exit(listener: Listener, method: Function) -> Function:
    name = method.__name__

    @wraps(method)
    def leave(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (recording := listener.current()) is None:
            return method(tensor, *args, **kwargs)
        caller = sys._getframe(1)
        is_internal = caller.f_globals.get("__name__", "").startswith("torch.")
        if name == "data_ptr" and is_internal and caller.f_code.co_name not in _HANDS_OVER:
            return method(tensor, *args, **kwargs)
        if kwargs.get("force"):  # these steps must be on the trace
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        with compat.no_dispatch_modes():
            result = method(tensor, *args, **kwargs)
            value = recording.read_out(tensor) if name == "tolist" else recording.expose(tensor)
            if value is not None and name != "data_ptr":
                recording.copies.note(tensor.detach(), value)
        return result

    return leave


def _compiled(listener: Listener, run: Function) -> Function:
    def call(graph: Any, inputs: Any) -> Any:
        if (recording := listener.current()) is None:
            return run(graph, inputs)
        return recording.opaque_call(instances(inputs, Tensor), lambda: run(graph, inputs))

    return call
