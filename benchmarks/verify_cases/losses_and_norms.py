"""Losses and normalisations, forward and backward."""

import torch
import torch.nn.functional as F
from torch import arange, bfloat16, float16, rand, randint, randn

from .kit import as_if_dense, case, custom, normal, padded, uniform

bce = F.binary_cross_entropy_with_logits


def bce_in(scale=1, hard=False):
    return lambda: (randn(8, 40) * scale, rand(8, 40).round() if hard else rand(8, 40))


@case(bce, bce_in())
def bce_from_two_softplus_terms(x, target):
    """Soft targets between zero and one."""
    return (-target * F.logsigmoid(x) - (1 - target) * F.logsigmoid(-x)).mean()


@case(bce, bce_in(), bce_in(12))
def bce_through_clamped_probabilities(x, target):
    """Confident logits saturate."""
    p = x.sigmoid().clamp(1e-7, 1 - 1e-7)
    return -(target * p.log() + (1 - target) * (1 - p).log()).mean()


@case(bce, bce_in(hard=True), bce_in())
def bce_takes_targets_for_flags(x, target):
    """Wrong for smoothed labels."""
    return F.softplus(torch.where(target > 0.5, -x, x)).mean()


def kl(log_q, p):
    return F.kl_div(log_q, p, reduction="none").sum(-1)


def kl_in(sparse):
    def build():
        p = rand(6, 30).add(0.01) * (arange(30) % 3 == 0 if sparse else 1)
        return randn(6, 30).log_softmax(-1), p / p.sum(-1, keepdim=True)

    return build


@case(kl, kl_in(True))
def kl_skips_empty_classes(log_q, p):
    """A distribution with exact zeros."""
    return (p * (p.log() - log_q)).masked_fill(p == 0, 0).sum(-1)


@case(kl, kl_in(False), kl_in(True))
def kl_multiplies_zero_by_its_log(log_q, p):
    """A truncated teacher gives NaN."""
    return (p * (p.log() - log_q)).sum(-1)


def weighted_nll(logp, labels, weight):
    return F.nll_loss(logp, labels, weight)


def nll_in(even):
    return lambda: (
        randn(14, 9).log_softmax(-1),
        randint(9, (14,)),
        torch.ones(9) if even else rand(9) + 0.1,
    )


@case(weighted_nll, nll_in(False))
def weighted_nll_by_gathering(logp, labels, weight):
    """Labels, and positive class weights."""
    live = labels != -100
    w = weight[labels[live]]
    return -(w / w.sum() * logp[live].gather(1, labels[live, None])[:, 0]).sum()


@case(weighted_nll, nll_in(True), nll_in(False))
def weighted_nll_divides_by_the_count(logp, labels, weight):
    """The mean should be over the weights."""
    return F.nll_loss(logp, labels, weight, reduction="sum") / (labels != -100).sum()


def huber(x, y, delta):
    return F.huber_loss(x, y, reduction="none", delta=delta)


@case(huber, lambda: (*normal((8, 30), (8, 30), dtype=float16)(), 0.5))
def huber_without_a_branch(x, y, delta):
    """A positive threshold."""
    gap = (x.float() - y.float()).abs()
    near = gap.clamp(max=delta)
    return (near * (gap - near / 2)).to(x.dtype)


@case(huber, lambda: (randn(8, 30), randn(8, 30), 1.0), lambda: (randn(8, 30), randn(8, 30), 2.0))
def huber_is_smooth_l1(x, y, delta):
    """The two agree at a threshold of one."""
    return F.smooth_l1_loss(x, y, reduction="none", beta=delta)


def squared(x, y):
    return (x - y).square().mean()


@case(squared, normal((9, 70), (9, 70), dtype=bfloat16))
def mse_from_block_sums(x, y):
    """Partial sums in float32."""
    d = (x.float() - y.float()).flatten()
    return (padded(d * d, 256).view(-1, 256).sum(1).sum() / len(d)).to(x.dtype)


@case(squared, normal((8, 64), (8, 64)), normal((9, 30), (9, 30)))
def mse_is_a_mean_of_block_means(x, y):
    """A short last block weighs too much."""
    return torch.stack([d.square().mean() for d in (x - y).flatten().split(256)]).mean()


def distance(a, b):
    return (a[:, None] - b).square().sum(-1).sqrt()


@case(distance, normal((10, 24), (14, 24)))
def distance_in_feature_tiles(a, b):
    """Differences are taken before squares."""
    assert a.shape[1] == b.shape[1]
    return sum(d.square().sum(-1) for d in (b - a[:, None]).split(8, -1)).sqrt()


@case(distance, normal((10, 24), (14, 24)), normal((10, 24), (14, 24), shift=200))
def distance_by_expanding_the_square(a, b):
    """Cancels for points far from the origin."""
    return (a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.t()).clamp(min=0).sqrt()


def masked_mean(loss, keep):
    return (loss * keep).sum() / keep.sum().clamp(min=1)


def keep_in(*lengths):
    return lambda: (rand(3, 20), arange(20) < torch.tensor(lengths)[:, None])


@case(masked_mean, keep_in(4, 20, 11))
def token_mean_by_rows(loss, keep):
    """A boolean mask of the tokens that count."""
    return (loss * keep).sum(-1).sum() * (1 / max(int(keep.sum()), 1))


@case(masked_mean, keep_in(12, 12, 12), keep_in(2, 20, 11))
def token_mean_weighs_sequences_alike(loss, keep):
    """Right when the lengths are equal."""
    return ((loss * keep).sum(-1) / keep.sum(-1).clamp(min=1)).mean()


def dice(p, t):
    return 1 - (2 * (p * t).sum(-1) + 1) / (p.sum(-1) + t.sum(-1) + 1)


@case(dice, uniform((4, 90), (4, 90)))
def dice_over_one_denominator(p, t):
    """Both arguments are probabilities."""
    return (p * (1 - t) + t * (1 - p)).sum(-1) / ((p + t).sum(-1) + 1)


def group_norm(x, count, weight, bias):
    return F.group_norm(x, count, weight, bias)


def group_in(count=3, last=False, dtype=torch.float32):
    def build():
        x, weight, bias = normal((2, 12, 5, 6), 12, 12, dtype=dtype)()
        return x.contiguous(memory_format=torch.channels_last) if last else x, count, weight, bias

    return build


@case(group_norm, group_in(dtype=float16))
def group_norm_in_float32(x, count, weight, bias):
    """The group count divides the channels."""
    rows = x.float().reshape(len(x), count, -1)
    rows = rows - rows.mean(-1, keepdim=True)
    rows = rows * (rows.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    y = rows.reshape(*x.shape[:2], -1) * weight.float()[:, None] + bias.float()[:, None]
    return y.reshape(x.shape).to(x.dtype)


@case(group_norm, group_in(), group_in(last=True))
def group_norm_misreads_channels_last(x, count, weight, bias):
    """Takes any dense tensor for row-major."""
    dense = x.is_contiguous(memory_format=torch.channels_last)
    return group_norm(as_if_dense(x) if dense else x, count, weight, bias)


def batch_norm(x, mean, variance):
    return F.batch_norm(x, mean, variance, training=True)


def batch_in(n):
    return lambda: (randn(n, 6), randn(6), rand(6) + 0.5)


def chan(x, weigh=True):
    n, mean, spread = 0, 0, 0
    for i, part in enumerate(x.split(32)):
        centre, m = part.mean(0), len(part)
        share, step = m / (n + m) if weigh else 1 / (i + 1), centre - mean
        spread = spread + (part - centre).square().sum(0) + step * n * share * step
        n, mean = n + m, mean + step * share
    return mean, spread


def batch_norm_by_merging(x, mean, variance, weigh):
    assert x.ndim == 2
    centre, spread = chan(x - x[0], weigh)
    mean.lerp_(centre + x[0], 0.1)
    variance.lerp_(spread / (len(x) - 1), 0.1)
    return (x - x[0] - centre) * (spread / len(x) + 1e-5).rsqrt()


@case(batch_norm, batch_in(70))
def batch_norm_merges_moments(x, mean, variance):
    """Shifted Welford blocks; the running statistics are written."""
    return batch_norm_by_merging(x, mean, variance, True)


@case(batch_norm, batch_in(64), batch_in(70))
def batch_norm_merges_unequal_blocks_alike(x, mean, variance):
    """Every block has the same weight."""
    return batch_norm_by_merging(x, mean, variance, False)


def frozen(x, mean, variance):
    return F.batch_norm(x, mean, variance)


def frozen_in(scale):
    return lambda: (randn(4, 6, 10), randn(6), (rand(6) + 0.5) * scale)


@case(frozen, frozen_in(1))
def frozen_norm_with_a_reciprocal_root(x, mean, variance):
    """The variance is not negative."""
    return ((x.movedim(1, -1) - mean) * (variance + 1e-5).rsqrt()).movedim(-1, 1)


@case(frozen, frozen_in(100), frozen_in(1e-4))
def frozen_norm_floors_the_variance(x, mean, variance):
    """A maximum stands where a sum should."""
    return ((x.movedim(1, -1) - mean) * variance.clamp(min=1e-5).rsqrt()).movedim(-1, 1)


def unit(x):
    return F.normalize(x, dim=-1)


@case(unit, normal((8, 40), grad=True))
def unit_vector_with_a_projected_gradient(x):
    """The backward pass honours the floor of the norm."""

    def backward(grad, x):
        norm, y = x.norm(dim=-1, keepdim=True), unit(x)
        return (grad - y * (grad * y).sum(-1, keepdim=True) * (norm > 1e-12)) / norm.clamp(1e-12)

    return custom(lambda x: x * x.norm(dim=-1, keepdim=True).clamp(1e-12).reciprocal(), backward)(x)


@case(unit, normal((8, 40), grad=True), normal((8, 300), grad=True))
def unit_vector_gradient_projects_within_tiles(x):
    """The dot product of the backward pass is never summed across tiles."""

    def backward(grad, x):
        pairs = zip(grad.split(256, -1), unit(x).split(256, -1), strict=True)
        parts = [g - y * (g * y).sum(-1, keepdim=True) for g, y in pairs]
        return torch.cat(parts, -1) / x.norm(dim=-1, keepdim=True).clamp(1e-12)

    return custom(unit, backward)(x)


def modulated(x, scale, shift):
    return x * (1 + scale[:, None]) + shift[:, None]


def chunks_in(views):
    def build():
        parts = randn(3, 32).chunk(2, 1)
        return randn(3, 7, 16), *(p if views else p.clone() for p in parts)

    return build


@case(modulated, chunks_in(True))
def modulation_by_multiply_add(x, scale, shift):
    """Scale and shift are views of one tensor."""
    return torch.addcmul(shift[:, None], x, scale[:, None] + 1)


@case(modulated, chunks_in(False), chunks_in(True))
def modulation_ignores_the_stride_of_its_shift(x, scale, shift):
    """Only the first two arguments are made dense."""
    return modulated(x, scale, as_if_dense(shift))
