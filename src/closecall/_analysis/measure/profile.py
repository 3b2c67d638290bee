"""An output's sizes and noise at evenly spaced elements: all that a tolerance needs of it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._arrays.convert import Array
from ..._arrays.windows import Window, within
from ..error_model.estimate import ErrorEstimate

# Budget: one row in a thousand is still met several times.
_POINTS = 2**13


@dataclass(frozen=True)
class Profile:
    size: Tensor  # of the exact values
    sigma: Tensor  # without the rounding of the output itself


class Profiler:
    """Takes the same elements of an output, however that is cut into chunks."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, count = shape, math.prod(shape)
        self._stride = (count // _POINTS) | 1  # odd, to visit every column
        self._size, self._sigma = torch.zeros(2, -(-count // self._stride), dtype=torch.float64)

    def add(self, estimate: ErrorEstimate, window: Window) -> None:
        """`window` is where the error bound lies in the output."""
        pair = estimate.exact, estimate.sigma
        slots: slice | Tensor = slice(None)
        if estimate.exact.shape == self._shape:
            exact, sigma = (each.flatten()[:: self._stride] for each in pair)
        else:
            inside, index = within(window, self._index)
            local = tuple(map(torch.from_numpy, index))
            slots, (exact, sigma) = torch.from_numpy(inside), (each[local] for each in pair)
        self._size[slots] = exact.abs() if exact.is_complex() else exact.double().abs()
        self._sigma[slots] = sigma.double()

    @cached_property
    def _index(self) -> tuple[Array, ...]:
        return np.unravel_index(np.arange(len(self._size)) * self._stride, self._shape)

    def profile(self) -> Profile:
        return Profile(self._size, self._sigma)
