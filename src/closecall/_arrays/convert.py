"""Anything array-like as a NumPy array, without a copy where that is possible."""

import sys
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.errors import InputError, describe
from .._core.formats import format_of

Array = NDArray[Any]


def dtype_named(name: str) -> np.dtype[Any] | None:
    """ml_dtypes can take a second to import, so it waits until one of its types is met."""
    kind = getattr(np, name, None) or getattr(import_module("ml_dtypes"), name, None)
    return None if kind is None else np.dtype(kind)


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of ml_dtypes, which NumPy's files and DLPack do not know."""
    return dtype.isbuiltin == 2


def unpacked_float4(packed: Array) -> Array:
    """Each byte holds two values, the first in its low bits, along the last axis."""
    pairs = np.stack([packed & 0xF, packed >> 4], axis=-1)
    shape = (*packed.shape[:-1], 2 * packed.shape[-1]) if packed.ndim else (2,)
    return pairs.reshape(shape).view(np.dtype(dtype_named("float4_e2m1fn")))


def is_array_like(value: object) -> bool:
    return isinstance(value, int | float | complex) or hasattr(value, "__array__")


def as_array(value: Any, name: str) -> Array:
    """`name` says what the value is, for the message if it is not an array of numbers."""
    if not is_array_like(value):
        raise InputError(f"{name} holds a {type(value).__name__}, which is not an array")
    torch = sys.modules.get("torch")
    try:
        is_tensor = torch is not None and isinstance(value, torch.Tensor)
        array = _from_torch(torch, value) if is_tensor else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({describe(error)})") from error
    if array.dtype.kind not in "biu" and format_of(array.dtype.newbyteorder("=")) is None:
        raise InputError(f"{name} has the dtype {array.dtype}, which closecall does not know")
    return array


def to_numpy(value: Any, name: str) -> Array:
    """As `as_array`, in this machine's byte order."""
    array = as_array(value, name)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_torch(torch: Any, tensor: Any) -> Array:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    if str(tensor.dtype) == "torch.float4_e2m1fn_x2":
        return unpacked_float4(np.from_dlpack(tensor.view(torch.uint8)))
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    # DLPack, since Tensor.numpy() would leave the caller's tensor unable to be resized.
    if dtype is not None and is_foreign(dtype):
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
        return np.asarray(np.from_dlpack(bits).view(dtype))
    return np.from_dlpack(tensor)
