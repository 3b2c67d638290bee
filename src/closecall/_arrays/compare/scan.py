"""One quick pass, which settles most comparisons."""

import numpy as np

from ..._core.formats import Format
from ..convert import Array, ulp, widen
from ..sides import Sides

# Two results that are each within one ulp of the truth.
CLOSE_ULP = 2


def all_equal(sides: Sides) -> bool:
    return all(np.array_equal(*sides.read(window)) for window in sides.windows())


def any_finite(sides: Sides) -> bool:
    return any(np.isfinite(side).any() for window in sides.windows() for side in sides.read(window))


def all_close(sides: Sides, format: Format) -> bool:
    """Whether every element is within CLOSE_ULP, or is the same NaN or infinity."""
    if sides.actual.flags.f_contiguous and sides.expected.flags.f_contiguous:
        sides = Sides(sides.actual.T, sides.expected.T)  # the order is of no account here
    with np.errstate(all="ignore"):
        return all(_is_close(*sides.read(window), format) for window in sides.windows())


def _is_close(actual: Array, expected: Array, format: Format) -> bool:
    size: Array = np.abs(expected) if expected.dtype.kind == "c" else expected
    # Infinity's bits are the exponent field, so masking with them gives the power of two below.
    exponent: Array = np.array(np.inf, size.dtype).view(f"u{size.itemsize}")
    allowed: Array = np.bitwise_and(size.view(exponent.dtype), exponent).view(size.dtype)
    allowed *= CLOSE_ULP * format.eps
    excess = np.abs(actual - expected)
    excess -= allowed
    if excess.max() <= 0 and allowed.max() < np.inf:
        return True
    # Infinities give NaN above. They, subnormals and the top of a binade get a second look.
    doubtful = (~(excess <= 0) | ~(allowed < np.inf)) & (actual != expected)
    return bool(within_ulp(widen(actual[doubtful]), widen(expected[doubtful]), format).all())


def within_ulp(actual: Array, expected: Array, format: Format) -> Array:
    """The plain form of `all_close`, element by element, for float64 or complex128."""
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        size = np.maximum(np.abs(actual), np.abs(expected))
        gap = np.abs(actual - expected)
        return np.asarray(same | (np.isfinite(gap) & (gap <= CLOSE_ULP * ulp(size, format))))
