"""Arrays of any dtype, in the dtypes that every release of safetensors has."""

import numpy as np

from ..._arrays.convert import Array, dtype_named

# Those of safetensors 0.4.1, both in its files and in its reader for torch.
_NATIVE = frozenset(
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"  # noqa: SIM905
    " float8_e4m3fn float8_e5m2".split()
)


def is_packed(dtype: np.dtype) -> bool:
    return dtype.name not in _NATIVE


def pack(array: Array) -> Array:
    """Complex numbers become pairs along a new last axis, and other dtypes signed integers."""
    array = np.require(array, requirements="C")
    if array.dtype.kind == "c":
        return array.reshape(-1).view(array.real.dtype).reshape(*array.shape, 2)
    return array.view(f"i{array.itemsize}") if is_packed(array.dtype) else array


def unpack(array: Array, name: str) -> Array:
    dtype = dtype_named(name)
    if dtype is None:
        raise ValueError(f"no dtype is named {name!r}")
    if dtype.kind == "c":
        return array.reshape(-1).view(dtype).reshape(array.shape[:-1])
    return array.view(dtype)
