"""Sums whose terms an index or a window picks, so that each result has its own number of them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...._core.formats import Format
from ...._core.tree import substitute
from ...._program import ops
from ...._program.execute import run
from ...._program.tensors import finite, is_float
from ..noise import ulp, unit
from .registry import OpContext, RoundingError, error_model
from .sums import (
    BIAS_SHARE,
    BINADES,
    CHANCE_SIGMAS,
    MIN_BIASED_TERMS,
    any_order,
    from_partials,
    lost_at,
)

Change = Callable[[Tensor], Tensor]
# The size of each result, had the terms been changed first.
AddUp = Callable[[Change], Tensor]

# Derived: equal terms lose the same quarter of an ulp, on average, at each of n steps: about 0.2 n
# u.
_EQUAL_TERMS_BIAS = 0.2
# Budget: each spacing costs two runs of the op. These cover totals down to 1/500 of the largest.
_MAX_SPACINGS = 12
# Cited: ATen's EmbeddingBagMode.
_MEAN_MODE, _MAX_MODE = 1, 2


def _applied_to(op: OpContext, change: Change) -> Tensor:
    """The op on other terms. It is linear in its float inputs, taken together."""

    def swap(x: Tensor) -> Tensor:
        return change(x) if is_float(x) else x

    args, kwargs = substitute((op.args, op.kwargs), Tensor, swap)
    kwargs = {name: abs(item) ** 2 if name == "alpha" else item for name, item in kwargs.items()}
    result: Tensor = run(op.node, args, kwargs)[0]
    return result.abs()


def _square(x: Tensor) -> Tensor:
    return x.abs().square()


@error_model("""
    index_add scatter_add index_put _index_put_impl _unsafe_index_put put bincount col2im
    unfold_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward upsample_nearest1d_backward
    upsample_nearest2d_backward upsample_nearest3d_backward
""")
def scattered_sum(op: OpContext) -> RoundingError:
    return _gathered(op, partial(_applied_to, op), op.result)


@error_model("_embedding_bag _embedding_bag_forward_only", discontinuous=True)
def bags(op: OpContext) -> RoundingError:
    y, indices, offsets = op.result, op.get("indices"), op.get("offsets")
    if op.get("mode") == _MAX_MODE or not len(indices):
        return RoundingError()
    bag = torch.searchsorted(offsets.long(), torch.arange(len(indices)), right=True) - 1
    is_used = (bag >= 0) & (bag < len(y)) & (indices != op.get("padding_idx"))
    bag, terms = bag[is_used], op.get("weight")[indices[is_used]]
    if (weights := op.get("per_sample_weights")) is not None:
        terms = terms * weights[is_used, None]

    def add_up(change: Change) -> Tensor:
        return torch.zeros_like(y).index_add_(0, bag, change(terms)).abs()

    divisor = add_up(torch.ones_like).clamp_min(1) if op.get("mode") == _MEAN_MODE else 1
    total = y * divisor
    error = _gathered(op, add_up, total)
    assert error.independent is not None and error.common_mode is not None
    # A weighted term, or the sum before its division, may be stored.
    stored = total.square() if weights is None else add_up(torch.square)
    independent = error.independent.hypot(from_partials(stored, op.inside))
    return RoundingError(independent / divisor, error.common_mode / divisor)


@error_model("""
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
""")
def average(op: OpContext) -> RoundingError:
    x, y, window = op.inputs[0], op.result, op.get("kernel_size") or [1]
    rank = 3 if op.node.name in ops.POOLS_3D else 2
    count = max(math.prod(window) ** (rank // len(window)), x.numel() / y.numel(), 2**rank)
    squares = _applied_to(op, _square) * _applied_to(op, torch.ones_like) / count
    return _uneven_sum(op, torch.full_like(squares, count), squares, y.abs())


def _uneven_sum(op: OpContext, count: Tensor, squares: Tensor, size: Tensor) -> RoundingError:
    format = op.accumulator
    # By Cauchy-Schwarz, total^2 reaches count * squares only if the terms are equal; and 98% of it
    # if they differ by a seventh of their size.
    alike = (size.square() > 0.98 * (count - 1) * squares) & (count >= MIN_BIASED_TERMS)
    bias = finite(alike * count * size) * (_EQUAL_TERMS_BIAS * BIAS_SHARE * unit(format))
    return RoundingError(from_partials(any_order(count, squares, size), format), bias)


def _gathered(op: OpContext, add_up: AddUp, total: Tensor) -> RoundingError:
    count, size = add_up(torch.ones_like), total.abs()
    error = _uneven_sum(op, count, add_up(_square), size)
    is_long = (count >= MIN_BIASED_TERMS) & (finite(size) > 0)
    if op.thorough and not total.is_complex() and is_long.any():
        assert error.common_mode is not None
        bias = _summation_bias(add_up, size, is_long, op.accumulator) * BIAS_SHARE
        error.common_mode = error.common_mode.maximum(bias)
    return error


def _summation_bias(add_up: AddUp, size: Tensor, is_long: Tensor, format: Format) -> Tensor:
    """As `summation_bias`: a few terms that come again and again lose the same each time."""
    own, worst = ulp(size, format), torch.zeros_like(size)
    tops = own[is_long].unique().tolist()
    spacings = {top / 2**lower for top in tops for lower in range(BINADES)}
    for spacing in sorted(spacings)[-_MAX_SPACINGS:]:
        total = add_up(partial(lost_at, spacing))
        by_chance = CHANCE_SIGMAS * add_up(partial(_squared_loss, spacing)).sqrt()
        is_passed = is_long & (own >= spacing) & (own < spacing * 2**BINADES)
        worst = worst.maximum(torch.where(is_passed & (total > by_chance), total, 0))
    return finite(worst)


def _squared_loss(spacing: float, x: Tensor) -> Tensor:
    return lost_at(spacing, x).square_()
