"""Arrays that lie in a file, and whose pages are given back once they have been read."""

import math
import mmap
import tempfile
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .convert import Array

Index = tuple[Array, ...]  # coordinates, an array for each axis

# One fault may map a huge page around the byte that was read, so whole ones are given back.
_HUGE_PAGE = 1 << 21
# Scattered elements are read this many bytes of the file at a time.
_STRETCH = 2 * _HUGE_PAGE


class Mapping(mmap.mmap):
    """A shared mapping of our own. Dropping the pages of a caller's could lose its changes."""

    @classmethod
    def of(cls, file: IO[bytes], writable: bool = False) -> "Mapping":
        file.flush()
        return cls(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)

    def array(self, offset: int, dtype: Any, shape: tuple[int, ...], **layout: Any) -> Array:
        return np.ndarray(shape, dtype, self, offset, **layout)

    def release(self, low: int, high: int) -> None:
        """Between two addresses. Windows has no such call, and trims a process by itself."""
        if hasattr(mmap, "MADV_DONTNEED"):
            address = byte_bounds(self.array(0, np.uint8, (1,)))[0]
            start = max(0, (low - address) // _HUGE_PAGE - 1) * _HUGE_PAGE
            self.madvise(mmap.MADV_DONTNEED, start, high - address - start + _HUGE_PAGE)


def _mapping_of(array: Array) -> Mapping | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, Mapping) else None


def release(view: Array) -> None:
    """Stop counting these elements against our memory. They can still be read."""
    if view.size and (mapping := _mapping_of(view)) is not None:
        mapping.release(*byte_bounds(view))


def take(array: Array, index: Index) -> Array:
    """`array[index]`, with only a stretch of a mapped file in memory at a time."""
    mapping = _mapping_of(array)
    if mapping is None or not index[0].size:
        return array[index]
    offsets = np.sum([each * step for each, step in zip(index, array.strides, strict=True)], axis=0)
    order = np.argsort(offsets, kind="stable")
    values, low = np.empty(order.size, array.dtype), byte_bounds(array)[0]
    for batch in np.split(order, np.flatnonzero(np.diff(offsets[order] // _STRETCH)) + 1):
        values[batch] = array[tuple(each[batch] for each in index)]
        mapping.release(low + int(offsets[batch[0]]), low + int(offsets[batch[-1]]))
    return values


def scratch(shape: tuple[int, ...]) -> Array:
    """Zeros in float64: in a temporary file if there are too many to keep in memory."""
    size = 8 * math.prod(shape)
    if size <= _STRETCH:
        return np.zeros(shape)
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return Mapping.of(file, writable=True).array(0, np.float64, shape)
