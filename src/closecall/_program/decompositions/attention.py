"""Every fused attention kernel, forward and backward, with its scores written out."""

import math

import torch
from torch import Tensor

from .. import ops
from ..primitives import inject_error
from .matmul import STEP_ERROR
from .reductions import logsumexp, safe_softmax
from .registry import register_decomposition


def _shared_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Grouped-query attention: each key or value head serves several query heads."""
    repeats = query.shape[-3] // tensor.shape[-3]
    if repeats == 1:
        return tensor
    grouped = tensor.unsqueeze(-3).expand(*tensor.shape[:-2], repeats, *tensor.shape[-2:])
    return grouped.flatten(-4, -3)


def _sum_shared_heads(grad: Tensor, like: Tensor) -> Tensor:
    if grad.shape[-3] == like.shape[-3]:
        return grad
    return torch.unflatten(grad, -3, (like.shape[-3], -1)).sum(-3)


def _factor(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = query @ _shared_heads(key, query).mT * _factor(query, scale)
    if is_causal:
        future = query.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


@register_decomposition(*ops.ATTENTION)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    attn_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, attn_mask, is_causal, scale)
    return safe_softmax(scores, -1) @ _shared_heads(value, query), logsumexp(scores, [-1])


@register_decomposition(*ops.ATTENTION_BACKWARD)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    is_causal: bool,
    scale: float | None,
    attn_mask: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """As flash attention does it: the weights from the log-sum, the row term from `out`."""
    scores = _scores(query, key, attn_mask, is_causal, scale)
    total = logsumexp(scores, [-1])
    weights = (scores - torch.where(total.isinf(), 0, total)).exp()
    grad_weights = grad @ _shared_heads(value, query).mT
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, True))
    return (
        grad_scores @ _shared_heads(key, query) * _factor(query, scale),
        _sum_shared_heads(grad_scores.mT @ query * _factor(query, scale), key),
        _sum_shared_heads(weights.mT @ grad, value),
        grad_scores,
    )


@register_decomposition("closecall::scores_backward")
def scores_backward(grad: Tensor, weights: Tensor, dim: int, terms: int) -> Tensor:
    """Flash attention takes the row term from the stored output, so it rounds on its own.

    In a peaked row it then no longer cancels the rounding of `grad`.
    """
    # The terms of that dot product are as large as those of `grad`, averaged by the weights.
    size = ((weights**2).sum(dim, True) * (grad**2).mean(dim, True)).sqrt()
    exact = (weights * grad).sum(dim, True)
    row: Tensor = inject_error(exact, size, STEP_ERROR * math.sqrt(terms), STEP_ERROR)
    return weights * (grad - row)
