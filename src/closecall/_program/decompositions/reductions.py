"""Means, variances, distances, the softmax family and the norm layers, as plain sums."""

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


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _last_dims(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.ndim - len(shape), x.ndim))


def _per_channel(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


@register_decomposition("native_layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    centred, variance, centre = moments(x, _last_dims(x, normalized_shape))
    scale = (variance + eps).rsqrt()
    return _affine(centred * scale, weight, bias), centre, scale


@register_decomposition("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dims, count = _last_dims(x, normalized_shape), math.prod(normalized_shape)
    normed, scaled = (x - mean) * rstd, _affine(grad, weight, None)
    slope = (scaled * normed).sum(dims, True)
    # Kernels also work it out as sum(g x) - mean * sum(g), which cancels if the mean is large.
    cancelled = (scaled**2).sum(dims, True).sqrt() * mean * rstd
    slope = inject_error(slope, cancelled, STEP_ERROR * math.sqrt(count))
    grad_x = (scaled - (scaled.sum(dims, True) + normed * slope) / count) * rstd
    rows = (math.prod(x.shape[: dims[0]]), *normalized_shape)
    return grad_x, (grad * normed).reshape(rows).sum(0), grad.reshape(rows).sum(0)


@register_decomposition("_fused_rms_norm")
def rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    scale = (mean(x**2, _last_dims(x, normalized_shape), keepdim=True) + eps).rsqrt()
    return _affine(x * scale, weight, None), scale


def _folded(
    x: Tensor, centre: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """One multiply-add an element, as kernels do it. It cancels when the mean is large."""
    gain = _affine(scale, weight, None)
    return x * gain + _affine(-centre, gain, bias)


@register_decomposition("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.reshape(len(x), group, x.shape[1] // group, math.prod(x.shape[2:]))
    _, variance, centre = moments(grouped, [2, 3])
    scale = (variance + eps).rsqrt()
    weight, bias = (None if t is None else t.reshape(group, -1, 1) for t in (weight, bias))
    return _folded(grouped, centre, scale, weight, bias), centre, scale


@register_decomposition(
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_batch_norm_with_update",
    "_batch_norm_no_update",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)
def batch_norm(
    op: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
) -> tuple[Tensor, ...]:
    centre, variance = _per_channel(running_mean, x), _per_channel(running_var, x)
    if training or op == "_batch_norm_with_update" or centre is None or variance is None:
        _, variance, centre = moments(x, [0, *range(2, x.ndim)])
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            unbiased = variance.flatten() * (count / max(count - 1, 1))
            running_mean.copy_(running_mean * (1 - momentum) + centre.flatten() * momentum)
            running_var.copy_(running_var * (1 - momentum) + unbiased * momentum)
    scale = (variance + eps).rsqrt()
    out = _folded(x, centre, scale, _per_channel(weight, x), _per_channel(bias, x))
    has_workspace = op.startswith(("cudnn", "_batch_norm"))
    workspace = [x.new_zeros(0, dtype=torch.uint8)] * has_workspace
    return out, centre.flatten(), scale.flatten(), *workspace
