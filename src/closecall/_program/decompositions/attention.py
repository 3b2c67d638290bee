"""Every fused attention kernel, forward and backward, with its scores written out.

They differ in their layouts, and in where a causal mask lies when queries and keys differ in
number: see torch/nn/attention/bias.py, flash_attn's mask.h and mem_eff_attention/kernel_forward.h.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..primitives import inject_error
from .matmul import STEP_ERROR
from .reductions import logsumexp, safe_softmax
from .registry import register_decomposition

# Derived: FlashAttention-3 rounds the weights to float8_e4m3fn for its second matmul. That has 4
# bits fewer than the bfloat16 that it writes.
_FLOAT8_STEPS = 2**4
# Seeds matter only with dropout. The rest size the launch, or say which results are wanted.
_BOOKKEEPING = """
    philox_seed philox_offset rng_state unused max_q max_k max_seqlen_q max_seqlen_k num_splits
    num_splits_key shared_storage_dqdkdv compute_log_sumexp bias_requires_grad enable_gqa
"""
# These have the arguments for packed sequences only to pass them on.
_UNPACKED = f"{_BOOKKEEPING} cum_seq_q cum_seq_k"


class _Band(NamedTuple):
    """How many keys before and after its own a query sees; None for all."""

    before: int | None
    after: int | None
    is_lower_right: bool  # whether the last query's own key is the last, or the first's the first

    @classmethod
    def of(
        cls, op: str, is_causal: bool, mask_type: int, window: int | None, *sides: int | None
    ) -> "_Band":
        if op in ops.FLASH_ATTENTION:
            before, after = (None if side is None or side < 0 else side for side in sides)
            return cls(before, 0 if is_causal else after, True)
        after = 0 if is_causal or mask_type else None
        return cls(window - 1 if window else None, after, {0: False, 1: False, 2: True}[mask_type])

    def masked(self, scores: Tensor) -> Tensor:
        rows, columns = scores.shape[-2:]
        own = columns - rows if self.is_lower_right else 0
        everything = scores.new_ones((rows, columns), dtype=torch.bool)
        if self.after is not None and self.after < columns:
            scores = scores.masked_fill(everything.triu(own + self.after + 1), -math.inf)
        if self.before is not None:
            scores = scores.masked_fill(everything.tril(own - self.before - 1), -math.inf)
        return scores


def _heads_first(op: str, tensor: Tensor, is_packed: bool) -> Tensor:
    """From the op's layout to (..., heads, positions, width), or back."""
    return tensor.transpose(-3, -2) if is_packed or op in ops.POSITIONS_FIRST else tensor


def _sequences(ends_q: list[int], ends_k: list[int]) -> Iterator[tuple[int, slice, slice]]:
    """The number, the queries and the keys of each of those that are packed into one tensor."""
    for index, (rows, columns) in enumerate(zip(pairwise(ends_q), pairwise(ends_k), strict=True)):
        if rows[0] < rows[1] or columns[0] < columns[1]:
            yield index, slice(*rows), slice(*columns)


def _joined(parts: tuple[Tensor, ...], like: Tensor) -> Tensor:
    """Positions past the last sequence are left unwritten by the kernels, and are zero here."""
    whole = torch.cat(parts, -2)
    return F.pad(whole, (0, 0, 0, like.shape[-2] - whole.shape[-2]))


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
    query: Tensor, key: Tensor, factor: Tensor | float, band: _Band, mask: Tensor | None
) -> Tensor:
    scores = band.masked(query @ _shared_heads(key, query).mT * factor)
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


@register_decomposition(*ops.ATTENTION, ignores=_BOOKKEEPING)
def attention(
    op: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    bias: Tensor | None = None,
    custom_mask_type: int = 0,
    window_size: int | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    cum_seq_q: list[int] | None = None,
    cum_seq_k: list[int] | None = None,
    seqused_k: list[int] | None = None,
    block_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    band = _Band.of(
        op, is_causal, custom_mask_type, window_size, window_size_left, window_size_right
    )
    mask, is_packed = bias if attn_mask is None else attn_mask, cum_seq_q is not None
    is_flash = op in ops.FLASH_ATTENTION
    is_cached = seqused_k is not None or block_table is not None
    if (is_cached and not (is_flash and is_packed)) or (is_packed and mask is not None):
        raise NotImplementedError
    query, key, value = (_heads_first(op, each, is_packed) for each in (query, key, value))

    def attend(q: Tensor, k: Tensor, v: Tensor, batch: int | slice) -> tuple[Tensor, Tensor]:
        factor: Tensor | float = _factor(q, scale)
        for descale in (each for each in (q_descale, k_descale) if each is not None):
            factor = _shared_heads(descale[batch, :, None, None], q) * factor
        scores = _scores(q, k, factor, band, mask)
        weights = safe_softmax(scores, -1)
        if op == "_scaled_dot_product_attention_math_for_mps":
            return weights @ _shared_heads(v, q), weights
        if any(each is not None for each in (q_descale, k_descale, v_descale)):
            weights = inject_error(weights, weights, 0.0, STEP_ERROR * _FLOAT8_STEPS)
        result = weights @ _shared_heads(v, q)
        if v_descale is not None:
            result = result * _shared_heads(v_descale[batch, :, None, None], q)
        total = logsumexp(scores, [-1])
        return result, total.masked_fill(total.isneginf(), math.inf if is_flash else 0)

    def cached(cache: Tensor, index: int, span: slice) -> Tensor:
        if block_table is None:
            cache = cache[..., span, :]
        else:  # (pages, heads, positions, width)
            cache = cache[block_table[index].clamp(0, len(cache) - 1)].transpose(0, 1).flatten(1, 2)
        return cache[..., : seqused_k[index] if seqused_k else span.stop - span.start, :]

    if cum_seq_q is None:
        result, total = attend(query, key, value, slice(None))
    else:
        parts = [
            attend(query[..., rows, :], cached(key, i, columns), cached(value, i, columns), i)
            for i, rows, columns in _sequences(cum_seq_q, cum_seq_k or cum_seq_q)
        ]
        result, total = (_joined(each, query) for each in zip(*parts, strict=True))
    result, total = _heads_first(op, result, is_packed), total.squeeze(-1)
    if out is not None:
        out.copy_(result)
        return (total,)
    # The other kernels' layouts of the log-sums of packed sequences vary with the release.
    return (result, total) if is_flash or not is_packed else (result,)


@register_decomposition(*ops.ATTENTION_BACKWARD & ops.PACKS_SEQUENCES, ignores=_BOOKKEEPING)
@register_decomposition(*ops.ATTENTION_BACKWARD - ops.PACKS_SEQUENCES, ignores=_UNPACKED)
def attention_backward(
    op: str,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor | None,
    scale: float | None,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    bias: Tensor | None = None,
    custom_mask_type: int = 0,
    window_size: int | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    cum_seq_q: list[int] | None = None,
    cum_seq_k: list[int] | None = None,
) -> tuple[Tensor, ...]:
    """`logsumexp` is None where it is that of these very scores."""
    band = _Band.of(
        op, is_causal, custom_mask_type, window_size, window_size_left, window_size_right
    )
    mask, is_packed = bias if attn_mask is None else attn_mask, bool(cum_seq_q)
    tensors = (_heads_first(op, each, is_packed) for each in (grad, query, key, value, out))
    grad, query, key, value, out = tensors
    factor, total = _factor(query, scale), logsumexp
    if total is not None:  # perhaps of more keys than these, as in ring attention
        if is_packed and op not in ops.FLASH_ATTENTION:
            raise NotImplementedError
        total = total.reshape(*query.shape[:-2], -1, 1)[..., : query.shape[-2], :]
    if not (cum_seq_q and cum_seq_k):
        scores = _scores(query, key, factor, band, mask)
        *grads, grad_scores = _gradients(grad, query, key, value, out, scores, total, factor)
        return *(_heads_first(op, each, is_packed) for each in grads), grad_scores
    parts = []
    for _, rows, columns in _sequences(cum_seq_q, cum_seq_k):
        g, q, o = (each[..., rows, :] for each in (grad, query, out))
        k, v = key[..., columns, :], value[..., columns, :]
        own = None if total is None else total[..., rows, :]
        parts.append(_gradients(g, q, k, v, o, _scores(q, k, factor, band, mask), own, factor))
    joined = map(_joined, zip(*parts, strict=True), (query, key, value))
    return tuple(_heads_first(op, each, is_packed) for each in joined)


def _gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    scores: Tensor,
    total: Tensor | None,
    factor: float,
) -> tuple[Tensor, ...]:
    """As flash attention does it: the weights from the log-sum, the row term from `out`."""
    total = logsumexp(scores, [-1]) if total is None else total
    weights = (scores - torch.where(total.isinf(), 0, total)).exp()
    grad_weights = grad @ _shared_heads(value, query).mT
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, True))
    return (
        grad_scores @ _shared_heads(key, query) * factor,
        _sum_shared_heads(grad_scores.mT @ query * factor, key),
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
