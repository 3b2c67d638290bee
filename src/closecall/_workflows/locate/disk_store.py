"""Tensors kept in a temporary file, so that memory does not grow with the number of layers."""

import ctypes
import hashlib
import os
import sys
import tempfile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.errors import InputError
from ..._program.tensors import as_bytes

# Budget: memory that is handed back must be faulted in again, so that is done only now and then.
_BYTES_PER_TRIM = 2**24


def trim_heap() -> None:
    """glibc keeps the holes that freed tensors leave, which came to two for each layer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Stored(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class DiskStore:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="closecall-")  # noqa: SIM115 - see __exit__
        self._offsets: dict[bytes, int] = {}
        self._moved = 0

    def __enter__(self) -> "DiskStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def put(self, tensor: Tensor, may_repeat: bool = True) -> Stored:
        """One module's output is the next one's input, so what `may_repeat` is written once."""
        data = as_bytes(tensor).numpy().data
        offset = end = self._file.seek(0, os.SEEK_END)
        if may_repeat:
            digest = hashlib.sha1(data, usedforsecurity=False).digest()
            offset = self._offsets.setdefault(digest, end)
        if offset == end:
            self._write(data)
        return Stored(offset, tuple(tensor.shape), tensor.dtype)

    def _count(self, amount: int) -> None:
        self._moved += amount
        if self._moved > _BYTES_PER_TRIM:
            self._moved = 0
            trim_heap()

    def _write(self, data: Any) -> None:
        self._count(data.nbytes)
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"the activations do not fit in {tempfile.gettempdir()} ({error.strerror});"
                " use a smaller input, or set TMPDIR to a folder with more room"
            ) from error

    def get(self, stored: Stored) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self._count(tensor.nbytes)
        self._file.seek(stored.offset)
        self._file.readinto(as_bytes(tensor).numpy().data)
        return tensor
