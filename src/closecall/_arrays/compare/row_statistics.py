"""Whether one rounded mean or sum for each row could have left these errors.

All of a row's elements share that one rounding, and which rows it moves is chance. So such errors
pick rows, although no kernel did.
"""

import math

import numpy as np

from ..._core.formats import FLOAT32, finest
from ..._core.thresholds import explains
from ..convert import Array
from ..numerics import finite, norm, rms
from .difference import Difference
from .error_scale import UlpScale

# Calibrated: a statistic keeps a third of its digits. In float32 that is an error of 0.5%: one ulp
# of a mean that is 40,000 times the row's spread.
_KEPT_DIGITS = 1 / 3
# Derived: an offset and a factor leave under 0.3 of this many random errors once in 1,400 times.
_MIN_LENGTH = 8
# Budget: so many rows are fitted, and so many elements of each.
_ROWS, _LENGTH = 16, 512
# Derived: a weight that this many rows share can fit only half of their random errors.
_MIN_SHARING = 3
# Calibrated: a weight acts on the whole row, where a tile does not. The median size of Gaussian
# ones is 0.67 of their RMS.
_MIN_MEDIAN = 0.3


def may_be_a_rounded_statistic(scale: UlpScale, difference: Difference) -> bool:
    """Rows may run along any axis, as in a batch norm."""
    shape, wrong = difference.shape, difference.positions[difference.wrong]
    largest = finest(scale.stored, FLOAT32).eps ** _KEPT_DIGITS
    return bool(wrong.size) and any(
        _fits(scale, _rows_through(wrong, length, math.prod(shape[axis + 1 :])), largest)
        for axis, length in enumerate(shape)
        if length >= _MIN_LENGTH
    )


def _rows_through(positions: Array, length: int, stride: int) -> Array:
    starts = np.unique(positions - positions // stride % length * stride)
    return np.asarray(_some(starts, _ROWS)[:, None] + _some(np.arange(length), _LENGTH) * stride)


def _some(items: Array, most: int) -> Array:
    return np.asarray(items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)])


def _fits(scale: UlpScale, positions: Array, largest: float) -> bool:
    held = scale.at(positions.ravel()).difference()
    errors, expected, weights = (
        finite(each).reshape(positions.shape) for each in (held.error, held.expected, held.sigma)
    )
    if any(norm(error) > largest * norm(row) for error, row in zip(errors, expected, strict=True)):
        return False
    weights = finite(weights.min(1, keepdims=True) / weights)

    def left_by(offset: Array) -> Array:
        return np.stack(
            [_residual(*row, offset) for row in zip(errors, weights, expected, strict=True)]
        )

    def is_explained(offset: Array) -> bool:
        return explains(norm(left_by(offset) * weights), norm(errors * weights))

    if is_explained(np.ones_like(errors[0])):
        return True
    if len(errors) < _MIN_SHARING:
        return False
    # A layer norm's weight and bias give the offset another size in each column.
    shared = np.linalg.svd(left_by(np.zeros_like(errors[0])), full_matrices=False)[2][0]
    return float(np.median(np.abs(shared))) >= _MIN_MEDIAN * rms(shared) and is_explained(shared)


def _residual(error: Array, weights: Array, expected: Array, offset: Array) -> Array:
    """What is left of a row's error by the best multiples of `expected` and `offset`."""
    basis = np.stack([each / (norm(each) or 1.0) for each in (expected, offset)], 1)
    multiples = np.linalg.lstsq(basis * weights[:, None], error * weights)[0]
    return np.asarray(error - basis @ multiples)
