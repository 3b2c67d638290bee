"""Sums in any order, and their relatives."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._formats import Format
from ..._tape.execute import run
from ..._tape.parts.products import STEP_ERROR
from ..._tape.program import Value, substitute
from ..noise import finite, rounding, ulp, unit
from .registry import Error, Step, model_of

# A bias is worked out for the worst order, so the lanes need only half of it as their sigma.
BIAS_SHARE = 0.5
# Shorter sums cannot drift further than their scatter.
MIN_BIASED_TERMS = 16
# A running sum spends 15/16 of its steps in its top four binades.
_BINADES = 4
# A bias counts only beyond this many standard deviations of what chance would give.
_CHANCE = 4
# Equal terms lose the same quarter of an ulp, on average, at each of n steps: about 0.2 n u.
_EQUAL_TERMS_DRIFT = 0.2
_SCALINGS = ("mul", "div", "neg", "masked_fill", "reshape", "squeeze", "detach", "clone")


def any_order(count: Any, squares: Tensor, total: Tensor) -> Tensor:
    """The sum of the squared partial sums, averaged over all orders of the terms."""
    return (squares / 2).addcmul_(total, total, value=1 / 3).mul_(count)


def from_partials(squared_partials: Tensor, format: Format) -> Tensor:
    return finite(squared_partials.sqrt_().mul_(STEP_ERROR * unit(format)))


def drift(terms: Tensor, format: Format) -> Tensor:
    """The error that does not average out along the last dimension: repeated or tiny terms."""
    spacing = ulp(terms.cumsum(-1).abs().amax(-1, keepdim=True), format)
    if terms.is_complex():
        return drift(terms.real, format).hypot(drift(terms.imag, format))
    worst = torch.zeros_like(spacing)
    for _ in range(_BINADES):
        lost = (terms / spacing).round_().mul_(spacing).sub_(terms)
        total = lost.sum(-1, keepdim=True).abs()
        by_chance = _CHANCE * lost.square_().sum(-1, keepdim=True).sqrt()
        worst = worst.maximum(torch.where(total > by_chance, total, 0))
        spacing = spacing / 2
    return worst.squeeze(-1)


def as_rows(x: Tensor, dims: Any) -> Tensor:
    """With the summed dimensions flattened into the last one."""
    summed = sorted(d % x.ndim for d in dims) if dims and x.ndim else list(range(x.ndim))
    kept = [d for d in range(x.ndim) if d not in summed]
    shape = [math.prod(x.shape[d] for d in each) for each in (kept, summed)]
    return x.permute(kept + summed).reshape(shape)


@model_of("sum")
def total(step: Step) -> Error:
    x, y, format = step.inputs[0], step.result, step.accumulator
    terms = as_rows(x.to(y.dtype), step.get("dim"))
    count = terms.shape[-1]
    if count < 2:
        return Error()
    squares = torch.linalg.vector_norm(terms, dim=-1).square_()
    partials = any_order(count - 1, squares, y.abs().reshape(-1))
    if not step.thorough or count < MIN_BIASED_TERMS:
        return Error(from_partials(partials, format).reshape(y.shape))
    partials = partials.maximum(torch.linalg.vector_norm(terms.cumsum(-1), dim=-1).square_())
    bias = finite(drift(terms, format)) * BIAS_SHARE
    return Error(from_partials(partials, format).reshape(y.shape), bias.reshape(y.shape))


@model_of("add sub")
def addition(step: Step) -> Error:
    """A sum and what is added to it may share one accumulator, and so all its roundings."""
    inputs, y = step.node.inputs, step.result
    if len(inputs) != 2 or any(value.shape != y.shape for value in inputs):
        return Error()
    counts = [_terms_behind(value) for value in inputs]
    if max(counts) < MIN_BIASED_TERMS:
        return Error()
    other = step.inputs[counts[0] > counts[1]].abs().double()
    return Error(from_partials(other.square() * max(counts), step.accumulator))


def _terms_behind(value: Value) -> int:
    """The length of the sum that this value is, or is a constant multiple of."""
    node = value.node
    while node is not None and node.name in _SCALINGS:
        floats = [each for each in node.inputs if each.is_float]
        node = floats[0].node if len(floats) == 1 else None
    if node is None or node.name != "sum":
        return 0
    return node.inputs[0].size // max(node.results[0].size, 1)


@model_of("cumsum")
def running_total(step: Step) -> Error:
    """A serial scan carries each error onward; a tree scan rounds log2(n) sums of parts."""
    y, dim, format = step.result, step.get("dim"), step.accumulator
    x = step.inputs[0].to(y.dtype)
    if not y.ndim:
        return Error()
    tree = x.abs().square().cumsum(dim) * math.log2(y.shape[dim] + 1)
    error = Error(from_partials(tree, format), walk=(finite(rounding(y, format)), dim))
    if step.thorough and not y.is_complex():
        spacing = ulp(y, format)
        lost = finite((x / spacing).round_().mul_(spacing).sub_(x))
        error.shared = lost.cumsum(dim) * BIAS_SHARE
    return error


@model_of("prod cumprod")
def chain_of_products(step: Step) -> Error:
    x, y = step.inputs[0], step.result
    is_scan = step.node.name == "cumprod" and y.ndim
    each = finite(y.abs()) * (STEP_ERROR * unit(step.inside) * (2 if y.is_complex() else 1))
    if not is_scan:
        return Error(each * math.sqrt(x.numel() / y.numel()))
    return Error(each * torch.ones_like(each).cumsum(step.get("dim")).sqrt())


def _applied_to(step: Step, change: Any) -> Tensor:
    """The op on other terms. It is linear in its float inputs, taken together."""

    def swap(x: Tensor) -> Tensor:
        return change(x.abs()) if x.is_floating_point() or x.is_complex() else x

    args, kwargs = substitute((step.args, step.kwargs), Tensor, swap)
    kwargs = {name: abs(item) ** 2 if name == "alpha" else item for name, item in kwargs.items()}
    result: Tensor = run(step.node, args, kwargs)[0]
    return result.abs()


@model_of("""
    index_add scatter_add index_put _index_put_impl _unsafe_index_put put bincount col2im
    unfold_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward upsample_nearest1d_backward
    upsample_nearest2d_backward upsample_nearest3d_backward
""")
def scattered_sum(step: Step) -> Error:
    count, squares = _applied_to(step, torch.ones_like), _applied_to(step, torch.square)
    return _uneven_sum(step, count, squares)


@model_of("""
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
""")
def average(step: Step) -> Error:
    x, y, window = step.inputs[0], step.result, step.get("kernel_size") or [1]
    rank = 3 if "3d" in step.node.name else 2
    count = max(math.prod(window) ** (rank // len(window)), x.numel() / y.numel(), 2**rank)
    squares = _applied_to(step, torch.square) * _applied_to(step, torch.ones_like) / count
    return _uneven_sum(step, torch.full_like(squares, count), squares)


def _uneven_sum(step: Step, count: Tensor, squares: Tensor) -> Error:
    size, format = step.result.abs(), step.accumulator
    # By Cauchy-Schwarz, total^2 reaches count * squares only if the terms are equal; and 98% of it
    # if they differ by a seventh of their size.
    alike = (size.square() > 0.98 * (count - 1) * squares) & (count >= MIN_BIASED_TERMS)
    bias = finite(alike * count * size) * (_EQUAL_TERMS_DRIFT * BIAS_SHARE * unit(format))
    return Error(from_partials(any_order(count, squares, size), format), bias)


@model_of("_fft_c2c _fft_r2c _fft_c2r")
def fourier_transform(step: Step) -> Error:
    """A fast Fourier transform rounds a few times in each of its log2(n) passes."""
    y, dims = step.result, step.get("dim")
    length = math.prod(max(y.shape[d], step.inputs[0].shape[d]) for d in dims)
    growth = (1 + math.sqrt(math.log2(length + 1))) * unit(step.inside)
    spread = finite(y.abs()).square().mean(dims, True).sqrt()
    return Error(finite(y.abs()).hypot(spread) * growth)
