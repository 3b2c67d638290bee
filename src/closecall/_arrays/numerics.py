"""Norms, ulp and finite parts of NumPy arrays, without overflow and without needless copies."""

import math

import numpy as np

from .._core.formats import Format
from .convert import Array

# In a sum this large, a square that vanished in float32 counted for less than 1e-18 of it.
_SAFE_SQUARES = (1e-20, math.inf)


def widen(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def binade(size: Array, format: Format) -> Array:
    """The power of two at or below each float32 or float64 `size`, within the normal range."""
    size = np.asarray(np.clip(size, format.tiny, format.largest))
    bits = size.view(f"u{size.itemsize}")
    # Infinity's bits are the exponent field.
    bits &= np.array(np.inf, size.dtype).view(bits.dtype)
    return size


def ulp(size: Array, format: Format) -> Array:
    """The spacing of `format` at each non-negative `size`."""
    return np.asarray(binade(size, format) * format.eps)


def zero_where(values: Array, mask: Array) -> Array:
    """By the bits: a product would keep NaN, and np.where is ten times slower on a ragged mask."""
    if values.dtype.kind == "c":
        return np.where(mask, 0, values)
    return np.asarray(values.view(f"u{values.itemsize}") * ~mask).view(values.dtype)


def norm(values: Array) -> float:
    """The Euclidean norm, scaled so that the squares neither overflow nor vanish."""
    if values.dtype in (np.float32, np.float64):
        with np.errstate(all="ignore"):
            # BLAS would start threads for float64, which costs more than so short a sum.
            flat = values.ravel()
            squares = float(flat @ flat if flat.itemsize == 4 else np.einsum("i,i", flat, flat))
        if _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]:
            return math.sqrt(squares)
        values = widen(values)
    sizes = np.abs(values).ravel()
    largest = float(sizes.max(initial=0))
    if largest == 0 or not math.isfinite(largest):
        return largest
    sizes = sizes / largest
    return largest * math.sqrt(float(np.dot(sizes, sizes)))


def rms(values: Array) -> float:
    return norm(values) / math.sqrt(values.size) if values.size else 0.0


def count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def is_same(first: Array, second: Array) -> Array:
    """Where they are equal, or both NaN."""
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def finite(values: Array) -> Array:
    """With zero for NaN and infinity."""
    is_finite = np.isfinite(values)
    return values if is_finite.all() else zero_where(values, ~is_finite)


def finite_abs(values: Array) -> Array:
    """Absolute values, with zero for NaN and infinity."""
    size: Array = np.abs(values)
    return size if np.isfinite(size.max(initial=0)) else zero_where(size, ~np.isfinite(size))
