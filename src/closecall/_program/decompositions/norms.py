"""The norm layers, as plain sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import inject_error
from .matmul import STEP_ERROR
from .reductions import mean, moments
from .registry import register_decomposition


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


@register_decomposition("native_layer_norm_backward", ignores="bias")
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


@register_decomposition("native_group_norm", ignores="N C HxW")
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
        _, variance, centre = moments(x, _other_dims(x))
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


# SyncBatchNorm's steps, as ATen/native/cuda/Normalization.cuh has them.


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _channels(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [_per_channel(each, x) for each in vectors]


@register_decomposition("batch_norm_stats")
def batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _, variance, centre = moments(x, _other_dims(x))
    return centre, (variance + eps).rsqrt()


@register_decomposition(
    "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts", ignores="x"
)
def gathered_statistics(
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    count: int = 0,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each process."""
    counts = (mean.new_full([len(mean)], count) if counts is None else counts)[:, None]
    total = counts.sum()
    centre = (mean * counts).sum(0) / total
    squares = ((invstd**-2 - eps + (mean - centre) ** 2) * counts).sum(0)
    for running, new in ((running_mean, centre), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + new * momentum)
    return centre, (squares / total + eps).rsqrt()


@register_decomposition("batch_norm_elemt", ignores="eps")
def normalised_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    return _folded(x, *_channels(x, mean, invstd, weight, bias))


@register_decomposition("batch_norm_backward_reduce", ignores="weight input_g weight_g bias_g")
def batch_gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor
) -> tuple[Tensor, ...]:
    total, slope = (
        grad.sum(_other_dims(x)),
        (grad * (x - _channels(x, mean)[0])).sum(_other_dims(x)),
    )
    return total, slope, slope * invstd, total


@register_decomposition("batch_norm_backward_elemt")
def batch_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    shift, slope = sum_dy / count.sum(), sum_dy_xmu * invstd**2 / count.sum()
    mean, shift, slope, gain = _channels(x, mean, shift, slope, _affine(invstd, weight, None))
    result: Tensor = (grad - shift - (x - mean) * slope) * gain
    return result
