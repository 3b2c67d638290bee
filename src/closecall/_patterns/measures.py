"""The size and the extent of a difference, as plain Python numbers."""

import math
from typing import Any

import numpy as np

from .._arrays.convert import Array, widen
from .._verdict import Ranges
from .difference import Difference

# In a sum this large, a square that vanished in float32 counted for less than 1e-18 of it.
_SAFE_SQUARES = (1e-20, math.inf)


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


def bounds(mask: Array) -> Ranges | None:
    """The first and last true index along each axis. None for a scalar, or if none is true."""
    if mask.ndim == 0 or not mask.any():
        return None
    hits = (np.flatnonzero(along(mask, axis)) for axis in range(mask.ndim))
    return tuple((int(each[0]), int(each[-1])) for each in hits)


def along(mask: Array, axis: int) -> Array:
    """For each index along `axis`, whether its slice holds a true element."""
    return np.asarray(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))


def extent(difference: Difference) -> Ranges | None:
    """The first and last wrong index along each axis, for `Where.ranges`."""
    return bounds(difference.wrong)


def figures(difference: Difference) -> dict[str, Any]:
    """The numbers that a report prints.

    As in `assert_close`, the maxima are over the wrong elements if there are any.
    `relative_error` leaves out NaN and infinity, and is None if all that was expected is zero.
    """
    error, size = np.abs(difference.error).ravel(), np.abs(widen(difference.expected)).ravel()
    wrong = difference.wrong.ravel()
    counted = wrong if wrong.any() else error > 0
    with np.errstate(all="ignore"):
        relative = np.where(np.isinf(error[counted]), np.inf, error[counted] / size[counted])
    finite = np.isfinite(error) & np.isfinite(size)
    scale = norm(size[finite])
    return {
        "mismatched": int(np.count_nonzero(wrong)),
        "total": int(error.size),
        "max_abs": float(error[counted].max(initial=0)),
        "max_rel": float(relative.max(initial=0)),
        "relative_error": norm(error[finite]) / scale if scale else None,
        "worst": _worst(difference, error) if counted.any() else None,
    }


def _worst(difference: Difference, error: Array) -> dict[str, Any]:
    z = difference.z.ravel()
    # Where sigma is zero every error is infinitely many sigma, so size breaks the tie.
    position = int(np.argmax(np.where(z == z.max(), error, -1.0)))
    index = np.unravel_index(position, difference.actual.shape)
    return {
        "index": [int(each) for each in index],
        "actual": _scalar(difference.actual[index]),
        "expected": _scalar(difference.expected[index]),
    }


def _scalar(element: Any) -> Any:
    return element.item() if isinstance(element, np.generic) else element
