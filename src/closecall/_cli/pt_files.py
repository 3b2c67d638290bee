"""Read a .pt file without running it: as tensors, or as arrays that stay in the file."""

import pickle
import re
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._arrays.convert import Array, dtype_named
from .._arrays.io.files import data_offset
from .._arrays.io.numpy_pickles import STAND_INS, NotNumbers
from .._arrays.windows import FileMapping
from .._core.errors import InputError, ignore_warnings


class _NotPlain(Exception):
    """It takes torch to make values of these bytes."""


def read_mapped(path: Path) -> Any:
    """torch.load(mmap=True) would keep every page that was read; a mapping of our own need not.

    Sparse, quantised and lazily conjugated tensors, and torch's old format, are loaded whole.
    """
    with suppress(_NotPlain, zipfile.BadZipFile, NotImplementedError, RuntimeError):
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            stored = [
                each for each in archive.infolist() if each.compress_type == zipfile.ZIP_STORED
            ]
            orders = {
                archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")
            }
            sizes = {data_offset(file, member): member.file_size for member in stored}
            mapping = FileMapping.of(file)
        if orders <= {sys.byteorder.encode()}:
            return _mapped(read_pt(path, device="meta"), mapping, sizes)
    return read_pt(path)


def _mapped(content: Any, mapping: FileMapping, sizes: dict[int, int]) -> Any:
    if isinstance(content, Mapping):
        return {key: _mapped(item, mapping, sizes) for key, item in content.items()}
    if isinstance(content, list | tuple):
        return [_mapped(item, mapping, sizes) for item in content]
    return _array(content, mapping, sizes) if isinstance(content, torch.Tensor) else content


def _array(tensor: torch.Tensor, mapping: FileMapping, sizes: dict[int, int]) -> Array:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtype_named(name)
    if not is_plain or tensor.is_conj() or tensor.is_neg() or dtype is None or name == "complex32":
        raise _NotPlain
    storage = tensor.untyped_storage()
    # Described in torch's notes on serialization. It is wrong if the file was zipped again.
    offset = getattr(storage, "_checkpoint_offset", -1)
    if sizes.get(offset) != storage.nbytes():
        raise _NotPlain
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    start = offset + int(tensor.storage_offset()) * tensor.itemsize
    strides = [step * tensor.itemsize for step in tensor.stride()]
    return mapping.array(start, dtype, tuple(tensor.shape), strides=strides)


def read_pt(path: Path, device: str = "cpu") -> Any:
    """Strides, aliasing and requires_grad come back as they were saved."""
    try:
        with (
            path.open("rb") as file,  # given a path, torch.load would go by its suffix
            ignore_warnings(),
            # What topk, sort, svd and the like return: tuples with names, and no code.
            torch.serialization.safe_globals([*torch.return_types.all_return_types, *STAND_INS]),
        ):
            return torch.load(file, map_location=device, weights_only=True)
    except NotNumbers:
        raise InputError(
            f"{path} holds a NumPy array of objects or records, and unpickling it could run code;"
            " save only arrays of numbers"
        ) from None
    except pickle.UnpicklingError as error:
        # torch's own message advises weights_only=False, which is not on offer here.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if not named:
            raise InputError(
                f"{path} cannot be read without running it as a pickle; if it is not damaged,"
                " save it again with torch.save and its default pickle_protocol"
            ) from None
        advice = "save only tensors, arrays, numbers and strings, in plain lists, tuples and dicts"
        raise InputError(
            f"{path} holds a Python object ({named[1]}), and unpickling it could run code; {advice}"
        ) from None
