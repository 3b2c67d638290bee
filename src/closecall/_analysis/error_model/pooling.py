"""A few samples give only a rough variance for each element, so like elements share theirs."""

import torch
from torch import Tensor

from .noise import magnitude

# The mean of n squared normals falls under this share of its variance about once in 10,000
# (chi-squared quantiles). An element further under its pool than that is really unlike it.
_LOWEST_SHARE = {1: 0.0, 8: 0.058, 32: 0.32}
# Fewer squares than this say little about a line or a binade.
_TELLING_COUNT = 16
_SMALLEST = torch.finfo(torch.float64).tiny


def pooled(variance: Tensor, exact: Tensor, samples: int, errs_wide: bool = False) -> Tensor:
    """Fit f(binade of the exact value) * row factor * column factor.

    A binade with few elements may by luck show far too little noise. If `errs_wide`, it gets no
    less than its neighbour.
    """
    if variance.numel() < 2:
        return variance
    width = next(size for size in reversed(variance.shape) if size > 1)
    own = variance.reshape(-1, width)
    binades = (magnitude(exact).reshape(-1).view(torch.int64) >> 52).bitwise_and_(0x7FF)
    counts = torch.bincount(binades).clamp_min_(1)
    fit, rest = torch.ones((), dtype=own.dtype), own
    for _ in range(1 if samples == 1 else 2):
        level = torch.bincount(binades, rest.flatten()).div_(counts).clamp_min_(_SMALLEST)
        level = _with_neighbours(level, counts) if errs_wide else level
        factor = level.index_select(0, binades).view_as(own)
        fit, rest = fit * factor, rest / factor
        for dim in (1, 0):
            if own.shape[dim] * samples >= _TELLING_COUNT:
                factor = rest.mean(dim, keepdim=True).clamp_min_(_SMALLEST)
                fit, rest = fit.mul_(factor), rest.div_(factor)
    if samples > 1:
        fit = fit.minimum(own / _LOWEST_SHARE[samples]).maximum(own)
    return fit.view(variance.shape)


def _with_neighbours(level: Tensor, counts: Tensor) -> Tensor:
    telling = (counts >= _TELLING_COUNT).nonzero().flatten()
    if not len(telling):
        return level
    nearest = torch.searchsorted(telling, torch.arange(len(level))).clamp_max_(len(telling) - 1)
    return level.maximum(level[telling[nearest]])
