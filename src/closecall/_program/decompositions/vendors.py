"""Ops that one vendor's library runs in place of an op that every device has."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..primitives import ctc_gradient
from .registry import register_decomposition

aten = torch.ops.aten
# Cited: `grid_sampler` in ATen/native/GridSampler.cpp calls cuDNN only for bilinear sampling, with
# zeros outside and the corners aligned.
_CUDNN_SAMPLING = 0, 0, True


@register_decomposition("cudnn_grid_sampler", "cudnn_grid_sampler_backward")
def grid_sampler(x: Tensor, grid: Tensor, grad: Tensor | None = None) -> Any:
    if grad is None:
        return aten.grid_sampler_2d(x, grid, *_CUDNN_SAMPLING)
    return aten.grid_sampler_2d_backward(grad, x, grid, *_CUDNN_SAMPLING, [True, True])


@register_decomposition("cudnn_affine_grid_generator")
def affine_grid(theta: Tensor, N: int, C: int, H: int, W: int) -> Tensor:
    return F.affine_grid(theta, [N, C, H, W], align_corners=True)


@register_decomposition("cudnn_affine_grid_generator_backward")
def affine_grid_backward(grad: Tensor, N: int, C: int, H: int, W: int) -> Any:
    return aten.affine_grid_generator_backward(grad, [N, C, H, W], True)


@register_decomposition("_cudnn_ctc_loss", "miopen_ctc_loss", ignores="zero_infinity")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: list[int],
    target_lengths: list[int],
    blank: int,
) -> tuple[Tensor, Tensor]:
    """Both libraries normalise their input again, and give the gradient with the loss."""
    arguments = log_probs.log_softmax(-1), targets, input_lengths, target_lengths, blank
    return aten._ctc_loss(*arguments)[0], ctc_gradient(*arguments)


@register_decomposition("max_pool2d", "max_pool2d_backward")
def max_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    grad: Tensor | None = None,
) -> Any:
    window = kernel_size, stride, padding, dilation, ceil_mode
    values, indices = aten.max_pool2d_with_indices(x, *window)
    if grad is None:
        return values
    return aten.max_pool2d_with_indices_backward(grad, x, *window, indices)


@register_decomposition("linear_backward")
def linear_backward(x: Tensor, grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    matrix = weight.reshape(-1, x.shape[-1])
    rows, grads = x.reshape(-1, x.shape[-1]), grad.reshape(-1, len(matrix))
    return grads @ matrix, grads.T @ rows, grads.sum(0)
