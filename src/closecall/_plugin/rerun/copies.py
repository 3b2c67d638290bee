"""Find the tensor behind a NumPy array or a Python number that a test compares."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core.errors import InputError
from ..._program.capture.memory import Memory
from ..._program.ir import Value
from ..._program.tensors import to_tensor

# The two sides of a comparison, and of the one before it. Each keeps its whole tape alive.
_RECENT = 4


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
