"""Means, variances, distances, and the softmax family, as plain sums."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..primitives import inject_error
from .matmul import STEP_ERROR
from .registry import register_decomposition

Dims = Sequence[int] | None

# Derived: Welford's running mean drifts by about 0.42u |mean| sqrt(k/3) after k terms. Summed into
# the squares, that moves the variance by 2 * 0.42 / sqrt(6) u |mean| std.
_WELFORD_ERROR = 0.35
# Calibrated: rounding a log-sum of this size costs 6 bits. To lose more is a fault.
_MAX_LOGIT = 128.0
# Budget: distances are written out only while all the differences fit in about 256 MB.
_MAX_DIFFERENCES = 2**25


def _dims(x: Tensor, dim: Dims) -> list[int]:
    return list(dim) if dim and x.ndim else list(range(x.ndim))


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[each] for each in _dims(x, dim))


@register_decomposition("mean")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.sum(_dims(x, dim), keepdim) / _count(x, dim)


def moments(x: Tensor, dim: Dims, correction: float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, the variance and the mean, with the dimensions kept."""
    centre = mean(x, dim, keepdim=True)
    centred = x - centre
    squares = (centred.abs() if x.is_complex() else centred) ** 2
    variance = squares.sum(_dims(x, dim), True) / max(_count(x, dim) - correction, 0)
    return centred, inject_error(variance, centre.abs() * variance.sqrt(), _WELFORD_ERROR), centre


@register_decomposition("var", "std", "var_mean", "std_mean")
def spread(op: str, x: Tensor, dim: Dims, correction: float | None) -> tuple[Tensor, ...]:
    _, variance, centre = moments(x, dim, 1 if correction is None else correction)
    result = variance.sqrt() if op.startswith("std") else variance
    return (result, centre) if op.endswith("mean") else (result,)


@register_decomposition("nansum")
def nansum(x: Tensor, dim: Dims) -> Tensor:
    return torch.where(x.isnan(), 0, x).sum(_dims(x, dim))


@register_decomposition("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    indices, rows = indices.flatten(), grad.reshape(indices.numel(), grad.shape[-1])
    if scale_grad_by_freq:
        counts = indices.new_zeros(num_weights).index_add(0, indices, torch.ones_like(indices))
        rows = rows / counts[indices, None]
    rows = rows.masked_fill((indices == padding_idx)[:, None], 0)
    return rows.new_zeros(num_weights, rows.shape[1]).index_add(0, indices, rows)


@register_decomposition("trace")
def trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


@register_decomposition("linalg_vector_norm")
def vector_norm(x: Tensor, ord: float, dim: Dims) -> Tensor:
    dims = _dims(x, dim)
    if ord == 0:
        return (x != 0).sum(dims).double()
    if math.isinf(ord):
        return x.abs().amax(dims) if ord > 0 else x.abs().amin(dims)
    if ord == 2:
        return ((x.abs() if x.is_complex() else x) ** 2).sum(dims).sqrt()
    return x.abs().sum(dims) if ord == 1 else (x.abs() ** ord).sum(dims) ** (1 / ord)


@register_decomposition("_cdist_forward")
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if compute_mode == 1 and p == 2:
        return euclidean_by_product(x1, x2)
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    if differences.numel() > _MAX_DIFFERENCES:
        raise NotImplementedError
    return vector_norm(differences, p, [-1])


@register_decomposition("_euclidean_dist")
def euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    left, right = (x1**2).sum(-1, True), (x2**2).sum(-1, True)
    rows = torch.cat([x1 * -2, left, torch.ones_like(left)], -1)
    columns = torch.cat([x2, torch.ones_like(right), right], -1)
    return (rows @ columns.mT).clamp_min(0).sqrt()


def _peak(x: Tensor, dims: list[int]) -> Tensor:
    peak = (x.real if x.is_complex() else x).amax(dims, True)
    return torch.where(peak.isinf(), 0, peak)


@register_decomposition("logsumexp")
def logsumexp(x: Tensor, dim: Dims) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float64))
    peak = _peak(x, _dims(x, dim))
    return peak + (x - peak).exp().sum(_dims(x, dim), True).log()


def _denominator(weights: Tensor, peak: Tensor, dim: int) -> Tensor:
    """Kernels also take exp(x - logsumexp(x)), and that is rounded at the size of the peak."""
    total = weights.sum(dim, True)
    noisy: Tensor = inject_error(total, total * peak, STEP_ERROR, 0.0, _MAX_LOGIT)
    return noisy


@register_decomposition("_softmax")
def softmax(x: Tensor, dim: int) -> Tensor:
    peak = x.amax(dim, True)
    weights = (x - peak).exp()
    return weights / _denominator(weights, peak, dim)


@register_decomposition("_safe_softmax")
def safe_softmax(x: Tensor, dim: int) -> Tensor:
    """Rows that are masked throughout give zeros."""
    peak = x.amax(dim, True)
    weights = (x - torch.where(peak.isinf(), 0, peak)).exp()
    return weights / torch.where(peak.isneginf(), 1, _denominator(weights, peak, dim))


@register_decomposition("_log_softmax")
def log_softmax(x: Tensor, dim: int) -> Tensor:
    peak = x.amax(dim, True)
    return x - (peak + (x - peak).exp().sum(dim, True).log())
