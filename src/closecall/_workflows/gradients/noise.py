"""Measure a function's own noise: what a smooth curve through nearby values leaves over.

The idea is that of Moré and Wild, "Estimating computational noise" (2011).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..._analysis.error_model.noise import finite, round_to
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from .space import rms

Curve = Callable[[float], Tensor]

# Uneven, so that they cannot keep step with a grid, and clear of a kink at the point itself.
_NODES = (0.07, 0.181, 0.313, 0.409, 0.557, 0.641, 0.773, 0.907, 1.0)
_DEGREE = 3  # which leaves five degrees of freedom for the noise
# A span of eps^0.55 holds 9 steps of bfloat16 and more of the others, and a cubic follows a
# smooth function across it to far under one step.
_SPAN_POWER = 0.55
# One rounding leaves about eps/5, of which a function may pass on only a small part, and a long
# or cancelling computation some tens of times as much.
_ONE_ROUNDING, _LEAST, _MOST = 0.2, 1 / 64, 64.0
# Noise of this many eps is no longer that of the format itself, unless something cancels.
_FOREIGN_EPS = 100.0
# Over an eighth of the span, noise stays as it is. Kinks fall 8 times, and smooth terms 4096.
_SHORTER, _PLATEAU = 8.0, 3.0
# So many distinct values lie on a narrower grid by a chance of under 2^-24.
_MIN_ON_GRID, _GRID_SAMPLE = 8, 256


def _residual_maker() -> Tensor:
    nodes = torch.tensor(_NODES, dtype=torch.float64, device="cpu")
    basis = torch.linalg.qr(torch.vander(nodes, _DEGREE + 1), "complete").Q
    freedom: Tensor = basis[:, _DEGREE + 1 :].T
    return freedom / math.sqrt(len(freedom))


_RESIDUALS = _residual_maker()


@dataclass(frozen=True)
class Noise:
    values: Tensor  # a row for each node

    def within(self, span: range) -> "Noise":
        return Noise(self.values[:, span.start : span.stop])

    @cached_property
    def sigma(self) -> Tensor:
        """For each element. Infinite where the values are not finite."""
        residuals = _RESIDUALS @ (self.values - self.values[0])
        largest = residuals.abs().amax(0).clamp_min(FLOAT64.tiny)
        sigma: Tensor = (residuals / largest).norm(dim=0) * largest
        return sigma.nan_to_num(math.inf, math.inf)

    @cached_property
    def share(self) -> float:
        size = rms(finite(self.values).flatten())
        return rms(finite(self.sigma)) / size if size else 0.0

    @cached_property
    def grid(self) -> Format | None:
        """The coarsest narrow format that holds every value, and whose rounding this could be."""
        sample = finite(self.values[:, :: self.values.shape[1] // _GRID_SAMPLE + 1])
        for format in (BFLOAT16, FLOAT16, FLOAT32):
            if _LEAST * _ONE_ROUNDING < self.share / format.eps < _MOST * _ONE_ROUNDING:
                is_on_grid = round_to(sample, format).equal(sample)
                if is_on_grid and len(sample.unique()) >= _MIN_ON_GRID:
                    return format
        return None

    def is_foreign_to(self, format: Format) -> bool:
        return self.share > _FOREIGN_EPS * format.eps


def span_for(format: Format) -> float:
    return float(format.eps**_SPAN_POWER)


def measure_noise(path: Curve, span: float) -> Noise:
    values = torch.stack([path(span * node) for node in _NODES])
    if not values.sum().isfinite():  # one side may lie outside the domain
        other = torch.stack([path(-span * node) for node in _NODES])
        values = torch.where(values.isfinite().all(0), values, other)
    return Noise(values)


def narrower_format(noise: Noise, own: Format) -> Format | None:
    """The format whose rounding this noise is, if that is not the function's own."""
    narrower = [each for each in (FLOAT32, FLOAT16, BFLOAT16) if each.eps > own.eps]
    if noise.grid in narrower:
        return noise.grid
    if not noise.is_foreign_to(own):
        return None
    ratios = {each: noise.share / (_ONE_ROUNDING * each.eps) for each in narrower}
    fitting = [each for each, ratio in ratios.items() if _LEAST < ratio < _MOST]
    return min(fitting, key=lambda each: abs(math.log(ratios[each])), default=None)


def staircase(path: Curve, own: Format) -> tuple[Format, Noise] | None:
    """The steps of a narrower format inside a function, which too short a span would miss."""
    for coarse in (FLOAT32, BFLOAT16):
        if coarse.eps <= own.eps:
            continue
        span = span_for(coarse) * 4  # so that there are still steps in the shorter span below
        noise = measure_noise(path, span)
        if (format := narrower_format(noise, own)) is not None:
            is_flat = measure_noise(path, span / _SHORTER).share * _PLATEAU > noise.share
            if is_flat or format == noise.grid:
                return format, noise
    return None
