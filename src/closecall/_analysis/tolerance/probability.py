"""How often a given tolerance will fail by chance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..error_model.noise import ulp
from .distribution import DifferenceDistribution, two_tails

# Where the noise is this many ulp, the steps of the format no longer show in it.
_SMOOTH_ULPS = 16
# The forecast is trusted to within this many doublings; the halvings find the best to 4%.
_DOUBLINGS, _HALVINGS = 4, 7
# Just under the largest difference, so that one which lies on a step of the format counts.
_JUST_UNDER = 0.999


@dataclass(frozen=True)
class FailureProbability:
    distribution: DifferenceDistribution
    rtol: float
    atol: float
    both_round: bool  # whether both results are rounded to the forecast's format

    def given(self, use: float, over: int, dof: float) -> float:
        """On the seed in hand, the worst element took `use` of its allowance, and `over` failed."""
        if not use:
            return 0.0
        scale = 1.0
        if use < torch.finfo(torch.float64).max:
            # The more independent errors there are, the less their largest varies between seeds.
            trust = 1 - 1 / (1 + math.log10(max(dof, 1)))
            scale = self._scale_with_median(use) ** trust
        # Failures beyond the first, which is why we are looking, show their rate directly.
        others = max(over - 1, 0) * min(dof / self.distribution.count, 1)
        return max(self._chance(1.0, scale), -math.expm1(-others))

    def _scale_with_median(self, use: float) -> float:
        """The factor on the noise at which this seed's worst element would be a typical one."""
        low, high = -float(_DOUBLINGS), float(_DOUBLINGS)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_too_noisy = self._chance(_JUST_UNDER * use, 2**middle) > 0.5
            low, high = (low, middle) if is_too_noisy else (middle, high)
        return float(2 ** ((low + high) / 2))

    def _chance(self, share: float, scale: float) -> float:
        """That some element takes over `share` of its allowance, with `scale` times the noise."""
        size, noise = self.distribution.size, self.distribution.sigma
        allowed, step = share * (size * self.rtol + self.atol), ulp(size, self.distribution.format)
        sigma = (noise * scale).clamp_min(torch.finfo(torch.float64).tiny)
        # Two rounded values differ by whole steps, and one rounding moves a value by half of one.
        start = (allowed / step).floor() * step if self.both_round else allowed - step / 2
        stepped = 2 * (_beyond(start, sigma) - _beyond(start + step, sigma)) / step
        each = torch.where(sigma > _SMOOTH_ULPS * step, two_tails(allowed / sigma), stepped)
        each = torch.where((size == 0) & (noise == 0), 0, each.nan_to_num(1.0)).clamp(0, 1)
        return float(-torch.expm1(torch.log1p(-each).mean(1) * self.distribution.count).mean())


def _beyond(limit: Tensor, sigma: Tensor) -> Tensor:
    """The mean of max(x - limit, 0) for a normal x."""
    z = (limit / sigma).abs().clamp_max(40)  # where the density underflows
    density = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
    return sigma * (density - z * two_tails(z) / 2) - limit.clamp_max(0)
