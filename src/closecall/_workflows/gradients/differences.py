"""A derivative along one direction, with an error bound for each output.

Central differences are taken from the shortest step upward, and extrapolated. A longer step has
less noise, and is believed only while it agrees with the shorter ones (Lepski's method). So a
pole, a kink or a fast wave nearby cannot lure the estimate.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._analysis.error_model.noise import finite
from ..._core.formats import FLOAT64, Format
from .noise import Curve
from .space import rms

# A difference of two noisy values over 2h has an RMS of 0.7 sigma / h. This is over four of those.
_NOISE_BOUND = 3.0
# No value is better than the rounding of its own format, and usually of a step or two more.
_FLOOR_EPS = 0.5
# Below eps^0.66, a derivative keeps under a third of its digits.
_SHORTEST_POWER = 0.66
# A kink's gap stays as the step grows, where curvature would grow by the step's ratio cubed.
_STEADY = 1.5
# Beside a pole, a step of a third of the distance changes the value by half.
_STEEP_CHANGE = 0.5
# A jump's gap falls as the step grows, as noise does, so it must stand far clearer of that.
_KINK_NOISES, _JUMP_NOISES = 2.0, 30.0
# A step across a kink leaves half its gap as an error, so one with a quarter of that was clear.
_CLEAR_OF_KINK = 1 / 8


@dataclass(frozen=True)
class Slope:
    value: Tensor
    error: Tensor  # infinite where no step gave finite values
    is_kinked: Tensor  # the two sides differ; `error` then spans both
    is_still: Tensor  # no step moved it at all
    is_steep: Tensor  # no step was short enough, so that `error` means nothing


@dataclass(frozen=True)
class _Stencil:
    slope: Tensor
    bend: Tensor  # the slope on the right, less that on the left
    noise: Tensor


def _steps(format: Format) -> tuple[float, Iterator[float]]:
    """Powers of two, which most inputs take without rounding."""
    stride = 2 if format is FLOAT64 else 1
    shortest = math.floor(math.log2(format.eps) * _SHORTEST_POWER)
    return 2.0**stride, (2.0**power for power in range(shortest, 1, stride))


def slope(path: Curve, centre: Tensor, sigma: Tensor, format: Format) -> Slope:
    ratio, steps = _steps(format)
    best = _BestEstimate(centre)
    # With five degrees of freedom, one sigma in fifty comes out under 0.4 of the truth.
    sigma = sigma.clamp_min(float(finite(sigma).median()) / 2)
    stencils: list[_Stencil] = []
    for step in steps:
        right, left = path(step), path(-step)
        best.is_still &= (right == centre) & (left == centre)
        floor = right.abs().maximum(left.abs()).clamp_min_(format.tiny) * (_FLOOR_EPS * format.eps)
        noise = sigma.maximum(floor) * (_NOISE_BOUND / step)
        bend = ((right - centre) + (left - centre)) / step
        if not stencils and format.is_half:
            best.is_steep = _is_steep(left, centre, right)
        stencils = [*stencils[-2:], _Stencil((right - left) / (2 * step), bend, noise)]
        if len(stencils) > 1 and not best.climb(stencils, ratio):
            break
    return Slope(
        best.value, best.error, best.is_kinked & ~best.is_steep, best.is_still, best.is_steep
    )


def _is_steep(left: Tensor, centre: Tensor, right: Tensor) -> Tensor:
    """Even the shortest step that 16 bits allow may reach across a pole."""
    ordinary = centre.abs().clamp_max(4 * centre.abs().median())  # 2.7 sigma, if Gaussian
    size = centre.abs().clamp_min(rms(finite(ordinary)))
    return (right - centre).abs().maximum((left - centre).abs()) > _STEEP_CHANGE * size


class _BestEstimate:
    def __init__(self, centre: Tensor) -> None:
        self.value, self.error = torch.zeros_like(centre), torch.full_like(centre, math.inf)
        self.is_kinked = torch.zeros_like(centre, dtype=torch.bool)
        self.is_still, self._is_open = ~self.is_kinked, ~self.is_kinked
        self.is_steep = self.is_kinked.clone()
        self._gap = torch.zeros_like(centre)  # at the last stencil, where it was more than noise

    def climb(self, stencils: list[_Stencil], ratio: float) -> bool:
        """Take in one more stencil, and say whether a further one could still help."""
        short, long = stencils[-2:]
        gap = ((ratio * short.bend - long.bend) / (ratio - 1)).abs()
        # Three values make a bend and two bends a gap, so that it has this much more noise.
        noise = short.noise * (2 * ratio / (ratio - 1))
        limit_ratio = (gap - noise).clamp_min(0)
        is_steady = (gap * _STEADY > self._gap) & (gap > _KINK_NOISES * noise)
        is_jump = gap > _JUMP_NOISES * noise
        is_kink = (is_steady | is_jump) & (gap < _STEADY * self._gap) & self._is_open
        self._gap = gap * (gap > _KINK_NOISES * noise)
        change = long.slope - short.slope
        before = self.error
        self._consider(short.slope, short.noise + change.abs() / ratio + limit_ratio / 2)
        if len(stencils) == 3:
            first = stencils[0]
            earlier = first.slope - (short.slope - first.slope) / (ratio**2 - 1)
            later = short.slope - change / (ratio**2 - 1)
            noise = first.noise * ratio**2 / (ratio**2 - 1)
            self._consider(earlier, noise + (later - earlier).abs() / ratio + limit_ratio / 2)
        # A kink that the shorter steps stayed clear of is none of this point's concern.
        is_here = is_kink & (self.error > gap * _CLEAR_OF_KINK)
        self.is_kinked |= is_here
        self.error = torch.where(is_here, self.error.maximum(gap), self.error)
        # Truncation after extrapolating grows with the fourth power of the step.
        is_spent = (self.error >= before) & (change.abs() > ratio**4 * self.error)
        self._is_open &= ~is_kink & ~is_spent
        return bool((self._is_open & ~self.is_still).any() or self.is_still.all())

    def _consider(self, value: Tensor, error: Tensor) -> None:
        self._is_open &= (value - self.value).abs() <= error + self.error
        is_better = self._is_open & (error < self.error)
        self.value = torch.where(is_better, value, self.value)
        self.error = torch.where(is_better, error, self.error)
