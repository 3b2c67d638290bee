"""One pass in small chunks, which settles most comparisons without a large temporary."""

from collections.abc import Iterator

import numpy as np

from .._arrays.convert import Array, ulp, widen
from .._formats import FLOAT32, Format, format_of

# Two results that are each within one ulp of the truth.
CLOSE_ULP = 2
# Two float32 chunks and their three temporaries take 640 KB, which stays in a second-level cache.
_CHUNK = 1 << 15


def _chunks(actual: Array, expected: Array) -> Iterator[tuple[Array, Array]]:
    """Matching pieces in memory order, whatever the strides."""
    flags = ["external_loop", "buffered", "zerosize_ok"]
    yield from np.nditer([actual, expected], flags, buffersize=_CHUNK)  # type: ignore[arg-type]


def all_equal(actual: Array, expected: Array) -> bool:
    return all(np.array_equal(*pair) for pair in _chunks(actual, expected))


def any_finite(actual: Array, expected: Array) -> bool:
    return any(np.isfinite(piece).any() for pair in _chunks(actual, expected) for piece in pair)


def all_close(actual: Array, expected: Array, format: Format) -> bool:
    """Whether every element is within CLOSE_ULP, or is the same NaN or infinity."""
    formats = [format_of(side.dtype) for side in (actual, expected)]
    fits = all(each and each.fraction_bits <= FLOAT32.fraction_bits for each in formats)
    real, bits = (np.float32, np.uint32) if fits else (np.float64, np.uint64)
    is_complex = "c" in (actual.dtype.kind, expected.dtype.kind)
    working = np.result_type(real, np.complex64) if is_complex else np.dtype(real)
    # Infinity's bits are the exponent field, so masking with them gives the power of two below.
    exponent: Array = np.array(np.inf, real).view(bits)
    with np.errstate(all="ignore"):
        for pair in _chunks(actual, expected):
            got, due = (piece.astype(working, copy=False) for piece in pair)
            size: Array = np.abs(due) if is_complex else due
            binade: Array = np.bitwise_and(size.view(bits), exponent).view(real)
            excess = np.abs(got - due)
            binade *= real(CLOSE_ULP * format.eps)
            excess -= binade
            # Infinities give NaN here. They, subnormals and the top of a binade get a second look.
            if not (excess.max() <= 0 and binade.max() < np.inf):
                doubtful = ~(excess <= 0) | ~(binade < np.inf)
                if not within_ulp(widen(got[doubtful]), widen(due[doubtful]), format).all():
                    return False
    return True


def within_ulp(actual: Array, expected: Array, format: Format) -> Array:
    """The plain form of `all_close`, element by element, for float64 or complex128."""
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        size = np.maximum(np.abs(actual), np.abs(expected))
        return np.asarray(same | (np.abs(actual - expected) <= CLOSE_ULP * ulp(size, format)))
