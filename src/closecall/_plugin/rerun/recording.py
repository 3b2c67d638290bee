"""Record a whole test: its fixtures, both sides of its comparisons, and what leaves PyTorch."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core.budget import checkpoint
from ..._core.errors import InputError
from ..._core.formats import Format, coarsest, finest, format_of
from ..._core.tree import instances, leaves
from ..._precision import Precision, loosest
from ..._program import compat, ops, schemas
from ..._program.capture.memory import Memory
from ..._program.capture.recorder import IsOwn, Recorder, Sources
from ..._program.ir import Op, Value, argument, ends_of, now, op_name
from ..._program.settings import observed_precision
from ..._program.tensors import to_tensor
from ..._workflows.pair.comparison import History, Operand
from .declared_casts import DeclaredCasts
from .written_arguments import WrittenArguments

# Gets an op that has just run, with its arguments and its result.
Observer = Callable[[Op, tuple[Any, ...], dict[str, Any], Any], None]

# Nodes and values refer to each other, so only the cycle collector frees the data in a dead
# trace. It takes a tenth of a second, and so does writing this many bytes.
_BYTES_BETWEEN_COLLECTIONS, _OPS_BETWEEN_PRUNINGS = 2**29, 4096
_LIFTED = 8  # more arrays than most kernels take
# The two sides of a comparison, and of the one before it. Each keeps its whole trace alive.
_RECENT = 4


class Recording(Recorder):
    """It keeps only what living tensors depend on, so a test may loop over large inputs."""

    def __init__(self, is_own: IsOwn, observer: Observer, casts: DeclaredCasts) -> None:
        sources = Sources(lambda code: is_own(code) or casts.is_declaring)
        super().__init__(Memory(restores=False), sources)
        self._casts = casts
        self._written = WrittenArguments(self.memory, is_own, _is_plain)
        self.copies = Copies()
        self._observer = observer
        self._fed: weakref.WeakKeyDictionary[Value, Format | None] = weakref.WeakKeyDictionary()
        self._float_reads: deque[int] = deque(maxlen=_OPS_BETWEEN_PRUNINGS)
        self._lifted: deque[Tensor] = deque(maxlen=_LIFTED)
        self._observed = Precision()
        self._ops = self._bytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled function must stay compiled: its kernels are what the test is about."""
        return True

    @property
    def is_on(self) -> bool:
        return self in compat.dispatch_modes()

    def paused(self) -> AbstractContextManager[Any]:
        return compat.no_dispatch_modes()

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        checkpoint()
        if compat.is_tracing():
            return op(*args, **kwargs)
        tensors = instances((args, kwargs), Tensor)
        if compat.is_higher_order(op) or any(map(_is_exotic, tensors)):
            return self.opaque_call(tensors, lambda: op(*args, **kwargs))
        if not schemas.only_changes_layout(op):
            names = schemas.written_arguments(op, args, kwargs)
            for each in instances([argument(op, args, kwargs, name) for name in names], Tensor):
                self._note_write(each, is_seen=op.namespace == "aten")
        if op in (torch.ops.aten.allclose.default, torch.ops.aten.equal.default):
            result = op(*args, **kwargs)
        else:
            result = super().__torch_dispatch__(op, types, args, kwargs)
        if result is not NotImplemented:
            self._observer(op, args, kwargs, result)
            self._after(op, tensors, result)
        return result

    def operand(self, compared: Any) -> Operand:
        """Call while paused. The data is copied, since the test may go on to change it."""
        if not _is_plain(compared):
            data = compared.detach().clone() if isinstance(compared, Tensor) else compared
            return Operand(data, self.copies.origin_of(compared, self.memory))
        value = self.memory.read(compared)
        if value.node is None and value.role != "random":  # as from `torch.from_numpy`
            value = self.copies.origin_of(compared, self.memory) or value
        return Operand(compared.detach().clone(), value)

    def history(self, frames: Iterable[FrameType]) -> History:
        """Call while paused. `frames` are the test's."""
        observed = loosest(self._observed, observed_precision(self.devices))
        reads, buffers = tuple(self._float_reads), self._written.buffers(frames)
        return History(observed, self._fed, reads, list(self.decisions), buffers)

    def forget_history(self) -> None:
        """A comparison has passed. What led up to it must not keep its trace alive."""
        self.decisions.clear()
        self._written.clear()
        self.has_exposed_floats = False

    def read_out(self, tensor: Tensor) -> Value | None:
        """Its values are about to become Python numbers."""
        if not _is_plain(tensor):
            return None
        value = self.memory.read(tensor)
        self.has_exposed_floats |= value.is_float
        if value.node is not None and value.is_float:
            self._float_reads.append(now())
        return value

    def expose(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Value | None:
        """Code that we cannot see gets this tensor's memory, and may work on it in `dtype`."""
        if not _is_plain(tensor):
            return None
        value = self.memory.read(tensor)
        self._note_write(tensor, is_seen=False)
        self.memory.watch(tensor)
        self.has_exposed_floats |= value.is_float
        format = format_of(dtype) if value.is_float else None
        for step in ends_of(value):
            own, earlier = format_of(step.dtype), self._fed.get(step)
            format = coarsest(format, own) if format else own
            self._fed[step] = finest(format, earlier) if format else None
        return value

    def opaque_call(self, inputs: list[Tensor], function: Callable[[], Any]) -> Any:
        with compat.no_dispatch_modes():
            for tensor in inputs:  # a compiled graph has autocast's casts inside it
                self.expose(tensor, self._casts.autocast)
            result = function()
            self._take_as_opaque(result)
        return result

    def _note_write(self, tensor: Tensor, is_seen: bool) -> None:
        if _is_plain(tensor) and tensor.numel() and not compat.is_in_backward():
            self._written.note(tensor, is_seen)

    def _take_as_opaque(self, result: Any) -> None:
        for tensor in filter(_is_plain, instances(result, Tensor)):
            if not self.memory.knows(tensor):
                self.memory.adopt(tensor, "opaque")
                self.memory.watch(tensor)

    def _look_inside(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: torch.device,
        written: list[Tensor],
    ) -> tuple[Any, bool]:
        """A custom op is the kernel under test, so the exact result may not come from it."""
        result, followed = super()._look_inside(op, args, kwargs, device, written)
        if not followed:
            for tensor in instances((args, kwargs), Tensor):
                self.expose(tensor)
            self._take_as_opaque(result)
        return result, True

    def _lift(self, tensor: Tensor) -> Tensor:
        """NumPy data that came in before anything left is an input the second time, too."""
        is_new = not self.memory.knows(tensor) and _is_plain(tensor) and tensor.numel() > 1
        if is_new and any(_same(tensor, earlier) for earlier in self._lifted):
            self.memory.adopt(tensor, "constant")
            self.memory.watch(tensor)
        super()._lift(tensor)
        if is_new and not self.has_exposed_floats:
            self._lifted.append(tensor.clone())
        return tensor

    def _note_state(self, tensors: list[Tensor], generator: Any) -> None:
        self.devices.update(tensor.device for tensor in tensors)

    def _after(self, op: Op, tensors: list[Tensor], result: Any) -> None:
        for value, number in self.read_as_numbers:
            self.copies.note(number, value)
            if value.node is not None:
                self._float_reads.append(now())
        self.read_as_numbers.clear()
        if op_name(op) in ops.USES_MATRIX_UNIT:  # a test may switch TF32 on for one
            devices = {tensor.device for tensor in tensors}
            self._observed = loosest(self._observed, observed_precision(devices))
        self._ops += 1
        if not op.is_view:
            self._bytes += sum(each.nbytes for each in leaves(result) if _is_plain(each))
        if self._bytes > _BYTES_BETWEEN_COLLECTIONS or not self._ops % _OPS_BETWEEN_PRUNINGS:
            self._prune()

    def _prune(self) -> None:
        self.memory.prune()
        if self._bytes > _BYTES_BETWEEN_COLLECTIONS:
            self._bytes = 0
            gc.collect()


def _same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and first.equal(second)


def _is_exotic(tensor: Tensor) -> bool:
    return tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn


def _is_plain(item: Any) -> bool:
    """Whether it holds values, in memory of its own. A subclass may wrap other tensors."""
    if not isinstance(item, Tensor) or _is_exotic(item) or item.is_meta:
        return False
    is_wrapper = compat.is_python_subclass(item) or not compat.has_storage(item)
    return item.layout == torch.strided and not is_wrapper and not compat.is_zero_tensor(item)


class Copies:
    def __init__(self) -> None:
        self._recent: deque[tuple[Any, Value]] = deque(maxlen=_RECENT)

    def note(self, data: Any, value: Value) -> None:
        """`data`, a tensor or a number, holds `value` and has left PyTorch."""
        if value.node is not None:
            self._recent.appendleft((data, value))

    def origin_of(self, compared: Any, memory: Memory) -> Value | None:
        view = _as_view_of_tensor(compared) if isinstance(compared, np.ndarray) else None
        if view is not None and memory.knows(view):
            return memory.read(view)
        try:
            tensor = to_tensor(compared, "a compared value")
        except (InputError, TypeError, RuntimeError):
            return None
        for entry in self._recent:
            if _holds(to_tensor(entry[0], "a copied value"), tensor):
                return entry[1]
        return None


def _as_view_of_tensor(array: np.ndarray[Any, Any]) -> Tensor | None:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, Tensor) or str(owner.dtype) != f"torch.{array.dtype}":
        return None
    size, storage = array.itemsize, owner.untyped_storage()
    start = array.__array_interface__["data"][0] - storage.data_ptr()
    if any(step < 0 or step % size for step in (*array.strides, start)):
        return None
    return owner.as_strided(array.shape, [step // size for step in array.strides], start // size)


def _holds(original: Tensor, copy: Tensor) -> bool:
    """The same values in the same order, though perhaps in another shape or a wider dtype."""
    if original.numel() != copy.numel() or original.is_complex() != copy.is_complex():
        return False
    if original.is_floating_point() != copy.is_floating_point():
        return False
    first, second = original.flatten().to(copy.dtype), copy.flatten()
    is_wider = copy.dtype.itemsize >= original.dtype.itemsize or not original.ndim
    return is_wider and bool(((first == second) | (torch.isnan(first) & second.isnan())).all())
