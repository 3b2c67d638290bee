"""Correct kernels, each by another route than its reference."""

import torch
import torch.nn.functional as F

from .kit import as_if_dense, case, normal, padded, uniform

HALF, BRAIN = torch.float16, torch.bfloat16


@case(lambda x: x.amin(-1), normal((8, 70), dtype=HALF))
def minimum_by_tiles(x):
    """Pads with the identity."""
    return padded(x, 32, torch.inf).unflatten(-1, (-1, 32)).amin(-1).amin(-1)


@case(lambda x: x.cumsum(-1), normal((4, 200), dtype=BRAIN))
def scan_with_a_carry(x):
    """Blocks in float32, rounded once."""
    parts, carry = [], 0
    for block in x.float().split(64, -1):
        parts.append(block.cumsum(-1) + carry)
        carry = parts[-1][..., -1:]
    return torch.cat(parts, -1).to(x.dtype)


@case(lambda x: x.abs().sum(-1), normal((8, 96)))
def tree_reduction(x):
    """Every level is padded to an even width."""
    x = x.abs()
    while x.shape[-1] > 1:
        x = torch.add(*padded(x, 2).chunk(2, -1))
    return x.sum(-1)


@case(F.linear, normal((16, 96), (24, 96), (24,), dtype=HALF))
def split_k_from_the_end(x, weight, bias):
    """Partial products in float32, last split first."""
    pairs = zip(x.float().split(40, -1), weight.float().split(40, -1), strict=True)
    return (sum(F.linear(a, b) for a, b in reversed(list(pairs))) + bias).to(x.dtype)


@case(F.mish, normal((16, 64), dtype=HALF))
def mish_with_one_exponential(x):
    """A rational form, its exponent capped."""
    grown = x.float().clamp(max=20).exp()
    n = grown * (grown + 2)
    return (x.float() * (n / (n + 2))).to(x.dtype)


@case(F.hardswish, normal((16, 64), dtype=BRAIN))
def flat_kernel_that_checks_its_layout(x):
    """Declines what it cannot load in dense vectors."""
    if not x.is_contiguous() or x.numel() % 8:
        raise ValueError("needs dense vectors of eight")
    wide = as_if_dense(x).float()
    return (wide * ((wide + 3).clamp(0, 6) / 6)).to(x.dtype)


@case(F.conv2d, normal((2, 3, 10, 10), (4, 3, 3, 3)))
def convolution_as_a_product(x, weight):
    """Unfolds patches and multiplies."""
    assert x.ndim == 4
    out = weight.flatten(1) @ F.unfold(x, weight.shape[2:])
    return out.unflatten(-1, (x.shape[2] - weight.shape[2] + 1, -1))


@case(lambda x, w: F.conv1d(x, w, stride=2, padding=1), normal((2, 4, 32), (6, 4, 3), dtype=BRAIN))
def strided_convolution_by_windows(x, w):
    """A contraction over a windowed view."""
    windows = F.pad(x.float(), (1, 1)).unfold(-1, w.shape[-1], 2)
    return torch.einsum("...clk,ock->...ol", windows, w.float()).to(x.dtype)


@case(lambda x: F.adaptive_avg_pool1d(x, 4), normal((2, 6, 30)))
def adaptive_pool_by_its_bounds(x):
    """Windows overlap and differ in width."""
    n = x.shape[-1]
    return torch.stack([x[..., i * n // 4 : -(-(i + 1) * n // 4)].mean(-1) for i in range(4)], -1)


@case(lambda x: F.max_pool2d(x, 3, 1, 1), normal((1, 4, 10, 10), dtype=HALF))
def separable_max_pool(x):
    """Rows, then columns."""
    x = F.pad(x, (1, 1, 1, 1), value=-torch.inf)
    return x.unfold(-1, 3, 1).amax(-1).unfold(-2, 3, 1).amax(-1)


@case(lambda x: F.group_norm(x, 4), normal((2, 16, 20), dtype=HALF))
def group_norm_centred_first(x):
    """Two passes in float32."""
    groups = x.float().reshape(len(x), 4, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return (centred * scale).reshape(x.shape).to(x.dtype)


@case(lambda x: x.var(-1, correction=0), normal((8, 100)))
def variance_about_a_pivot(x):
    """Subtracts the first element before its two passes."""
    moved = x - x[..., :1]
    return (moved - moved.mean(-1, keepdim=True)).square().mean(-1)


@case(torch.tanh, normal((8, 64)))
def tanh_from_expm1(x):
    """Safe at both ends."""
    fall = (-2 * x.abs()).expm1()
    return (-fall / (fall + 2)).copysign(x)


@case(F.logsigmoid, normal((8, 64), dtype=BRAIN))
def log_sigmoid_by_parts(x):
    """The exponent is never positive."""
    return (x.float().clamp(max=0) - (-x.float().abs()).exp().log1p()).to(x.dtype)


@case(lambda x: F.normalize(x, dim=-1), normal((8, 48)))
def unit_vectors_by_a_reciprocal(x):
    """Keeps the floor on the norm."""
    return x * x.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-12).reciprocal()


@case(lambda x: x.argmax(-1), normal((8, 64), dtype=BRAIN))
def argmax_as_the_least_index(x):
    """First of equals, and NaN wins."""
    best = (x == x.amax(-1, keepdim=True)) | x.isnan()
    return torch.arange(x.shape[-1]).where(best, x.shape[-1]).amin(-1)


@case(lambda x: x.median(-1).values, normal((8, 33), dtype=HALF))
def median_by_sorting(x):
    """The lower middle, NaN kept."""
    middle = x.sort().values[..., (x.shape[-1] - 1) // 2]
    return middle.masked_fill(x.isnan().any(-1), torch.nan)


@case(lambda x: x.log_softmax(-1), normal((4, 96), dtype=HALF))
def log_softmax_from_block_statistics(x):
    """Fully masked blocks add nothing."""
    moved = x.float() - x.amax(-1, keepdim=True)
    parts = torch.stack([block.logsumexp(-1) for block in moved.split(32, -1)], -1)
    return (moved - parts.logsumexp(-1, keepdim=True)).to(x.dtype)


@case(lambda x: 30 * (x / 30).tanh(), normal((8, 64), dtype=BRAIN, scale=10))
def soft_cap_fused(x):
    """Rounds once where the reference rounds three times."""
    return ((x.float() * (1 / 30)).tanh() * 30).to(x.dtype)


@case(lambda a, b: (a[:, None] - b).norm(dim=-1), normal((12, 32), (10, 32)))
def distances_by_chunks(a, b):
    """Differences first, sixteen features at a time."""
    return sum(part.square().sum(-1) for part in (a[:, None] - b).split(16, -1)).sqrt()


@case(lambda x: x.roll(5, -1), normal((8, 48), dtype=HALF))
def ring_by_remainder(x):
    """Also for rings shorter than the shift."""
    return x[..., (torch.arange(x.shape[-1]) - 5) % max(x.shape[-1], 1)]


@case(
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    normal((2, 4, 12, 16), *[(2, 2, 20, 16)] * 2, dtype=BRAIN),
)
def grouped_attention_with_late_division(q, k, v):
    """Weights are rounded to the input's type before the second product."""
    k, v = (t.float().repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q.float() @ k.mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.to(q.dtype).float() @ v / weights.sum(-1, keepdim=True)).to(q.dtype)


@case(lambda x: x.cumprod(-1), uniform((4, 24)))
def running_product_in_two_halves(x):
    """The second half is scaled afterwards."""
    cut = (x.shape[-1] + 1) // 2
    first = x[..., :cut].cumprod(-1)
    return torch.cat([first, x[..., cut:].cumprod(-1) * first[..., -1:]], -1)


@case(F.smooth_l1_loss, normal((8, 40), (8, 40)))
def huber_without_a_branch(x, y):
    """One expression for both regimes."""
    gap = (x - y).abs()
    near = gap.clamp(max=1)
    return (near * (gap - 0.5 * near)).mean()


@case(torch.mv, normal((24, 80), (80,), dtype=BRAIN))
def matrix_vector_by_lanes(matrix, vector):
    """Thirty-two strided partial sums."""
    products = padded(matrix.float() * vector.float(), 32)
    return products.unflatten(1, (-1, 32)).sum(1).sum(1).to(matrix.dtype)


@case(lambda x: F.pixel_shuffle(x, 2), normal((2, 8, 5, 6), dtype=HALF))
def pixel_shuffle_by_four_stores(x):
    """Fills all of an uninitialised output."""
    out = x.new_empty(*x.shape[:-3], x.shape[-3] // 4, 2 * x.shape[-2], 2 * x.shape[-1])
    for phase in range(4):
        out[..., phase // 2 :: 2, phase % 2 :: 2] = x[..., phase::4, :, :]
    return out
