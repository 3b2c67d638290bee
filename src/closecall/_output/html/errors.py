"""The errors of one array as a plot needs them, from `compare` or from the judge."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..._arrays.compare.difference import Difference
from ..._arrays.compare.error_scale import SIGMA_PER_MEAN, ErrorScale, UlpScale
from ..._arrays.convert import Array
from ..._arrays.windows import Sides, Window, release, scratch, whole
from ..._precision import Precision

# A finite error where next to none was allowed. Infinity is kept for NaN and infinity themselves.
HUGE = 1e30


@dataclass(frozen=True)
class ErrorUnit:
    """What the sizes of errors are counted in, and what is expected of them."""

    name: str  # "ulp" or "sigma"
    limit: float
    share_above: Callable[[float], float]  # of the widest noise that passes


@dataclass(frozen=True)
class ErrorField:
    shape: tuple[int, ...]  # a scalar's is (1,)
    windows: Callable[[], Iterator[Window]]
    # For a window: each error over its limit, and in `unit`.
    read: Callable[[Window], tuple[Array, Array]]
    unit: ErrorUnit | None  # None for integers
    output: int | str | None = None  # which one of several this is


def of_arrays(sides: Sides, contract: Precision) -> ErrorField:
    if sides.format is None:
        return _of_integers(sides)
    scale = UlpScale(sides, sides.format, contract)

    def read(window: Window) -> tuple[Array, Array]:
        errors = scale.within(window)
        return _bounded(errors.ratio, errors.error), _bounded(errors.in_ulp, errors.error)

    rms = SIGMA_PER_MEAN * scale.limits.mean
    unit = ErrorUnit("ulp", scale.limits.each, lambda size: _real_tail(size / rms))
    return ErrorField(sides.actual.shape, sides.windows, read, unit)


def of_difference(difference: Difference) -> ErrorField:
    shape = difference.actual.shape
    return of_pieces([(whole(shape), difference)], shape)


def of_pieces(pieces: Iterable[tuple[Window, Difference]], shape: tuple[int, ...]) -> ErrorField:
    """Only each error's size in sigma is kept, in a temporary file if there are many."""
    sizes = scratch(shape or (1,))
    for window, piece in pieces:
        if piece.format is None:
            sizes[window] = np.where(piece.actual != piece.expected, HUGE, 0)
        else:
            sizes[window] = _bounded(piece.z, piece.error)
        release(sizes[window])
    limit = piece.limit if piece.format else 1.0

    def read(window: Window) -> tuple[Array, Array]:
        return sizes[window] / limit, sizes[window]

    tail = _complex_tail if piece.actual.dtype.kind == "c" else _real_tail
    unit = ErrorUnit("sigma", limit, tail) if piece.format else None
    return ErrorField(sizes.shape, Sides(sizes, sizes).windows, read, unit)


def _of_integers(sides: Sides) -> ErrorField:
    def read(window: Window) -> tuple[Array, Array]:
        ratio = np.minimum(ErrorScale(sides).within(window).ratio, HUGE)
        return ratio, ratio

    return ErrorField(sides.actual.shape, sides.windows, read, None)


def _bounded(values: Array, error: Array) -> Array:
    if values.max(initial=0) < HUGE:
        return values
    return np.where(np.isfinite(error), np.minimum(values, HUGE), np.inf)


def _real_tail(sigmas: float) -> float:
    return math.erfc(sigmas / math.sqrt(2))


def _complex_tail(sigmas: float) -> float:
    """The modulus of a complex Gaussian has Rayleigh's distribution."""
    return math.exp(-(sigmas**2))
