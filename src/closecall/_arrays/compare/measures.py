"""The size of a difference, as plain Python numbers."""

import math
from typing import Any

import numpy as np

from ..convert import Array, widen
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


def strays(actual: Array, expected: Array, wrong: Array) -> tuple[Array, dict[str, Any]]:
    """The wrong elements that are not finite on both sides, and how many hold what."""
    finite, nan = np.isfinite(actual), np.isnan(actual)
    odd = np.asarray(wrong & ~(finite & np.isfinite(expected)))
    holding = {"nans": nan, "infinities": ~finite & ~nan, "finite": finite}
    return odd, {name: int(np.count_nonzero(odd & mask)) for name, mask in holding.items()}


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
