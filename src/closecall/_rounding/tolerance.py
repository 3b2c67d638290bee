"""The rtol and atol that two correct results stay within."""

import math

import torch

from .gauge import Gauge
from .noise import finite

# Either side of the comparison may err.
_TWO_SIDES = math.sqrt(2)
# The error is taken as relative if its ratio to the value varies no more than this, across
# enough elements that some would have come near zero had there been cancellation.
_RELATIVE_SPREAD, _RELATIVE_ELEMENTS = 8.0, 256


def bounds(gauge: Gauge) -> tuple[float, float]:
    if gauge.format is None or not gauge.exact.numel():
        return 0.0, 0.0
    reach, size = gauge.limit * _TWO_SIDES, gauge.exact.abs()
    is_normal = gauge.sampled(size).clamp(max=gauge.format.largest) > gauge.format.tiny
    ratios = finite(gauge.sampled(gauge.sigma) / gauge.sampled(size))[is_normal]
    rtol = 0.0
    if len(ratios):
        # Otherwise only the output's own rounding is sure to shrink with the value.
        rtol = min(gauge.format.unit, ratios.max().item())
        if len(ratios) >= _RELATIVE_ELEMENTS and ratios.max() <= _RELATIVE_SPREAD * ratios.median():
            rtol = ratios.max().item()
        else:
            rtol = _tightest_rtol(gauge, rtol)
    atol = torch.add(gauge.sigma, size, alpha=-rtol, out=size).nan_to_num_(0.0).max().item()
    return reach * rtol, reach * max(atol, 0.0)


def _tightest_rtol(gauge: Gauge, least: float) -> float:
    """Where the largest values also have the largest errors, rtol can take over from atol."""
    sigma, size = finite(gauge.sampled(gauge.sigma)), finite(gauge.sampled(gauge.exact).abs())
    typical = size.square().mean().sqrt()
    if len(size) < _RELATIVE_ELEMENTS or not 0 < typical < math.inf:
        return least
    rtols = (sigma.max() / typical * torch.linspace(0, 1, 9)).clamp_min(least)
    atols = (sigma - rtols[:, None] * size).amax(1).clamp_min(0)
    return float(rtols[(rtols * typical + atols).argmin()])


def round_up(number: float) -> float:
    """To two digits, as a person would write it."""
    nearest = float(f"{number:.1e}")
    if nearest >= number or not math.isfinite(number):
        return nearest
    return float(f"{nearest + 10.0 ** (math.floor(math.log10(number)) - 1):.1e}")
