"""Layer, RMS, group and batch norm. Most backward passes come from torch's decompositions."""

import math
from collections.abc import Sequence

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
