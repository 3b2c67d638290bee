"""The errors of one output, kept in as little memory as its diagnosis needs."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..._arrays.compare.difference import Difference
from ..._arrays.compare.excerpt import Gatherer
from ..._arrays.convert import as_array
from ..._arrays.sides import Window
from ..._core.budget import require
from ..._program.execute import widen
from .bound import ErrorBound


def piece_of(actual: Tensor, bound: ErrorBound) -> Difference:
    """A chunk's part of the output, beside its error bound."""
    if bound.format is not None:
        actual = widen(actual)
    elif actual.is_floating_point():
        actual = actual.double()
    is_right = bound.error(actual) == 0  # such as an overflow that was due
    exact = torch.where(is_right, actual, bound.exact.to(actual.dtype))
    sigma = bound.sigma.double() * (math.sqrt(2) if actual.is_complex() else 1)
    arrays = (each.contiguous().numpy() for each in (actual, exact, sigma))
    return Difference(next(arrays), next(arrays), next(arrays), bound.limit, bound.format)


def joined(pieces: Iterable[tuple[Window, Difference]], shape: tuple[int, ...]) -> Difference:
    whole = None
    for window, piece in pieces:
        if piece.actual.shape == shape:
            return piece
        if whole is None:
            dtypes = piece.actual.dtype, piece.expected.dtype, piece.sigma.dtype
            require(math.prod(shape) * sum(each.itemsize for each in dtypes), "the exact result")
            actual, expected, sigma = (np.empty(shape, dtype) for dtype in dtypes)
            whole = Difference(actual, expected, sigma, piece.limit, piece.format)
        whole.actual[window], whole.expected[window] = piece.actual, piece.expected
        whole.sigma[window] = piece.sigma
    assert whole is not None
    return whole


def gatherer_for(actual: Tensor, own: Tensor | None) -> Gatherer:
    """Without the reference's own output, no wrong layout can be named."""
    stand_in = torch.zeros(()).expand(actual.shape) if own is None else own
    return Gatherer(as_array(actual, "actual"), as_array(stand_in, "the reference's result"))
