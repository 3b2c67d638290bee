"""An output's sizes and noise at evenly spaced elements: all that a tolerance needs of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._rounding.envelope import Envelope

# One row in a thousand is still met several times.
_POINTS = 2**13


@dataclass(frozen=True)
class Profile:
    size: Tensor  # of the exact values
    sigma: Tensor  # without the rounding of the output itself


class Sampler:
    """Takes the same elements of an output, however that is cut into chunks."""

    def __init__(self, count: int) -> None:
        self._stride = (count // _POINTS) | 1  # odd, to visit every column
        self._seen = 0
        self._parts: list[tuple[Tensor, Tensor]] = []

    def add(self, envelope: Envelope) -> None:
        chosen = slice(-self._seen % self._stride, None, self._stride)
        exact, sigma = (each.flatten()[chosen] for each in (envelope.exact, envelope.sigma))
        size = exact.abs() if exact.is_complex() else exact.double().abs()
        self._parts.append((size, sigma.clone()))
        self._seen += envelope.exact.numel()

    def profile(self) -> Profile:
        return Profile(*map(torch.cat, zip(*self._parts, strict=True)))
