"""Recurrences, convolutions, pooling and resampling."""

import torch
import torch.nn.functional as F
from torch import arange, bfloat16, float16, rand, randn

from .kit import case, custom, normal, padded

_carry, _halo = {}, {}


def recurrence(decay, x, state):
    out = []
    for a, b in zip(decay.unbind(-1), x.unbind(-1), strict=True):
        out.append(state := a * state + b)
    return torch.stack(out, -1)


def decay_in(n=24, low=0.8, start=1.0):
    return lambda: (low + (1 - low) * rand(4, n), randn(4, n), randn(4) * start)


@case(recurrence, decay_in(40, 0))
def recurrence_by_associative_scan(a, x, state):
    """Decays lie between zero and one."""
    for step in (2**i for i in range((x.shape[-1] - 1).bit_length())):
        x = x + a * F.pad(x[..., :-step], (step, 0))
        a = a * F.pad(a[..., :-step], (step, 0), value=1)
    return x + a * state[..., None]


@case(recurrence, decay_in(), decay_in(200, 0))
def recurrence_divides_by_the_running_product(a, x, state):
    """The product of decays underflows."""
    product = a.cumprod(-1)
    return product * (state[..., None] + (x / product).cumsum(-1))


@case(recurrence, decay_in(start=0), decay_in())
def recurrence_does_not_decay_the_initial_state(a, x, state):
    """Right from a state of zero."""
    return recurrence(F.pad(a[..., 1:], (1, 0), value=1), x, state)


def smoothed(x):
    return recurrence(torch.full_like(x, 0.9), x, torch.zeros_like(x[..., 0]))


@case(smoothed, normal((4, 50), dtype=bfloat16))
def smoothing_as_a_toeplitz_product(x):
    """A lower triangle of powers, in float32."""
    state, out, gap = torch.zeros(x.shape[:-1]), [], arange(16) - arange(16)[:, None]
    for part in padded(x.float(), 16).split(16, -1):
        out.append(part @ (0.9**gap).triu() + state[..., None] * 0.9 ** arange(1, 17))
        state = out[-1][..., -1]
    return torch.cat(out, -1)[..., : x.shape[-1]].to(x.dtype)


@case(smoothed, normal((4, 50)), normal((4, 50)), stateful=True)
def smoothing_starts_from_the_last_call(x):
    """The carry buffer is zeroed only when it is made."""
    carry = _carry.setdefault(x.shape[:-1], torch.zeros(x.shape[:-1]))
    out = recurrence(torch.full_like(x, 0.9), x, carry)
    carry.copy_(out[..., -1])
    return out


def returns(rewards, done, gamma):
    keep = (~done).to(rewards.dtype) * gamma
    return recurrence(keep.flip(-1), rewards.flip(-1), torch.zeros_like(rewards[..., 0])).flip(-1)


def episodes(rate):
    return lambda: (randn(4, 48), (rand(4, 48) < rate) | (arange(48) == 47), 0.95)


def returns_in_chunks(rewards, done, gamma, cut):
    carry, out = torch.zeros_like(rewards[..., :1]), []
    for r, d in list(zip(rewards.split(16, -1), done.split(16, -1), strict=True))[::-1]:
        reach = ((~d if cut else torch.ones_like(d)) * gamma).flip(-1).cumprod(-1).flip(-1)
        out.insert(0, returns(r, d, gamma) + reach * carry)
        carry = out[0][..., :1]
    return torch.cat(out, -1)


@case(returns, episodes(0.1))
def returns_with_a_carry(rewards, done, gamma):
    """Episode ends cut the carry."""
    return returns_in_chunks(rewards, done, gamma, True)


@case(returns, episodes(0), episodes(0.1))
def returns_leak_across_episodes(rewards, done, gamma):
    """The carry between chunks ignores episode ends."""
    return returns_in_chunks(rewards, done, gamma, False)


def retention(q, k, v):
    return (q @ k.mT).tril() @ v


def retention_in_chunks(q, k, v, keep):
    state, out = torch.zeros(*q.shape[:-2], k.shape[-1], v.shape[-1]), []
    for a, b, c in zip(*(t.float().split(16, -2) for t in (q, k, v)), strict=True):
        out.append(retention(a, b, c) + a @ state)
        state = state * keep + b.mT @ c
    return torch.cat(out, -2).to(q.dtype)


@case(retention, normal(*[(2, 40, 8)] * 3, dtype=float16))
def retention_with_a_chunk_state(q, k, v):
    """A recurrent form of a quadratic reference."""
    assert q.shape == k.shape
    return retention_in_chunks(q, k, v, 1)


@case(retention, normal(*[(2, 32, 8)] * 3), normal(*[(2, 48, 8)] * 3))
def retention_remembers_one_chunk(q, k, v):
    """Shows from the third chunk."""
    return retention_in_chunks(q, k, v, 0)


def decay_matrix(rates):
    total, n = rates.cumsum(-1), rates.shape[-1]
    future = torch.ones(n, n, dtype=torch.bool).triu(1)
    return (total[..., None] - total[..., None, :]).masked_fill(future, -torch.inf).exp()


@case(decay_matrix, lambda: (-rand(3, 20),))
def decay_matrix_from_segment_sums(rates):
    """Log decays are negative; no difference of long sums."""
    return rates[..., None].expand(*rates.shape, rates.shape[-1]).tril(-1).cumsum(-2).exp().tril()


@case(decay_matrix, lambda: (-rand(3, 20),), lambda: (-rand(3, 20) * 16,))
def decay_matrix_masks_by_multiplying(rates):
    """The upper triangle overflows, and infinity times zero is NaN."""
    total, n = rates.cumsum(-1), rates.shape[-1]
    return (total[..., None] - total[..., None, :]).exp() * torch.ones(n, n).tril()


def product(x):
    return x.prod(-1)


def factors(zero):
    return lambda: (((rand(5, 12) + 0.5) * (arange(12) != zero)).requires_grad_(),)


@case(product, factors(-1))
def product_gradient_from_both_sides(x):
    """Prefix and suffix products, with no division."""

    def before(x):
        return F.pad(x, (1, 0), value=1)[..., :-1].cumprod(-1)

    return custom(product, lambda g, x: g[..., None] * before(x) * before(x.flip(-1)).flip(-1))(x)


@case(product, factors(-1), factors(3))
def product_gradient_divides_by_the_factor(x):
    """A factor of zero gives NaN."""
    return custom(product, lambda g, x: (g * product(x))[..., None] / x)(x)


def causal_conv(x, taps):
    return F.conv1d(F.pad(x, (taps.shape[1] - 1, 0)), taps[:, None], groups=len(taps))


@case(causal_conv, normal((2, 6, 30), (6, 4), dtype=bfloat16))
def causal_conv_by_shifts(x, taps):
    """Depthwise, so channels and filters are tied."""
    assert x.shape[-2] == len(taps)
    wide, n = F.pad(x.float(), (taps.shape[1] - 1, 0)), x.shape[-1]
    out = sum(wide[..., i : i + n] * w[:, None] for i, w in enumerate(taps.float().t()))
    return out.to(x.dtype)


@case(causal_conv, normal((2, 6, 30), (6, 4)), normal((2, 6, 140), (6, 4)))
def causal_conv_has_no_halo(x, taps):
    """Each tile of 128 starts from zeros."""
    return torch.cat([causal_conv(part, taps) for part in x.split(128, -1)], -1)


@case(causal_conv, normal((2, 6, 30), (6, 4)), normal((2, 6, 30), (6, 6)))
def causal_conv_unrolls_four_taps(x, taps):
    """Wider filters lose their oldest taps."""
    return causal_conv(x, taps[:, -4:])


def long_conv(x, h):
    return causal_conv(x[None], h.flip(-1))[0]


def by_fft(x, h, size):
    spectrum = torch.fft.rfft(x.double(), size) * torch.fft.rfft(h.double(), size)
    return torch.fft.irfft(spectrum, size)[..., : x.shape[-1]].to(x.dtype)


@case(long_conv, normal((3, 40), (3, 9)), normal((3, 60), (3, 9)))
def fft_conv_wraps_round(x, h):
    """The transform is sized for the signal alone."""
    return by_fft(x, h, 1 << x.shape[-1].bit_length())


def conv(x, w, stride):
    return F.conv2d(x, w, None, stride, (w.shape[2] // 2, w.shape[3] // 2))


def conv_in(height=8, width=8, stride=2, taps=(3, 3)):
    return lambda: (randn(2, 3, height, width), randn(4, 3, *taps), stride)


@case(conv, conv_in(9, 7))
def conv_as_a_matrix_product(x, w, stride):
    """Unfolded patches, with an integer stride."""
    a, b = w.shape[2:]
    patches = F.pad(x, (b // 2, b // 2, a // 2, a // 2)).unfold(2, a, stride).unfold(3, b, stride)
    return torch.einsum("nchwab,ocab->nohw", patches, w)


@case(conv, conv_in(), conv_in(9, 7))
def conv_floors_its_output_size(x, w, stride):
    """Odd images lose their last row and column."""
    return conv(x, w, stride)[..., : x.shape[2] // stride, : x.shape[3] // stride]


@case(conv, conv_in(8, 8, 1), conv_in(6, 10, 1))
def conv_checks_columns_against_the_height(x, w, stride):
    """Wrong for wide images."""
    return conv(x * (arange(x.shape[3]) < x.shape[2]), w, stride)


def upconv(x, w):
    return F.conv_transpose1d(x, w, stride=2)


def upconv_by_taps(x, w, keep):
    n, out = x.shape[-1], torch.zeros(len(x), w.shape[1], 2 * x.shape[-1] - 2 + w.shape[2])
    for i in range(w.shape[2]):
        out[..., i : i + 2 * n - 1 : 2].mul_(keep).add_(w[..., i].t() @ x)
    return out


@case(upconv, normal((2, 4, 11), (4, 5, 3)))
def transposed_conv_by_overlap_add(x, w):
    """One product for each tap."""
    return upconv_by_taps(x, w, 1)


@case(upconv, normal((2, 4, 11), (4, 5, 2)), normal((2, 4, 11), (4, 5, 3)))
def transposed_conv_stores_over_overlaps(x, w):
    """Right while the filter is no wider than the stride."""
    return upconv_by_taps(x, w, 0)


def max_pool(x):
    return F.max_pool1d(x, 2)


@case(lambda x: F.max_pool2d(x, 3, 2, 1), normal((2, 3, 9, 12), dtype=float16))
def max_pool_one_axis_at_a_time(x):
    """Separable, with minus infinity round the edge."""
    wide = F.pad(x, (1, 1, 1, 1), value=-torch.inf)
    return wide.unfold(-1, 3, 2).amax(-1).unfold(-2, 3, 2).amax(-1)


@case(max_pool, normal((2, 3, 20), grad=True), lambda: (randn(2, 3, 20).relu().requires_grad_(),))
def max_pool_gradient_goes_to_every_tie(x):
    """After a ReLU, equal maxima each get the whole gradient."""

    def spread(y, x):
        return F.pad(y.repeat_interleave(2, -1), (0, x.shape[-1] % 2))

    return custom(max_pool, lambda g, x: spread(g, x) * (x == spread(max_pool(x), x)))(x)


def adaptive(x, size):
    return F.adaptive_avg_pool1d(x, size)


@case(adaptive, lambda: (randn(2, 3, 23), 5))
def adaptive_pool_by_window(x, size):
    """Windows overlap when the size does not divide."""
    n = x.shape[-1]
    windows = [x[..., i * n // size : -(-(i + 1) * n // size)] for i in range(size)]
    return torch.stack([w.flip(-1).sum(-1) * (1 / w.shape[-1]) for w in windows], -1)


@case(adaptive, lambda: (randn(2, 3, 24), 4), lambda: (randn(2, 3, 23), 4))
def adaptive_pool_floors_the_window_end(x, size):
    """Right when the size divides the length."""
    n = x.shape[-1]
    windows = [x[..., i * n // size : (i + 1) * n // size] for i in range(size)]
    return torch.stack([w.mean(-1) for w in windows], -1)


def sampled(image, places):
    grid = torch.stack([places, torch.zeros_like(places)], -1)[None, None]
    return F.grid_sample(image[None, :, None], grid, align_corners=True)[0, :, 0]


def lerp_at(image, places, masked):
    n = image.shape[1]
    at = (places + 1) / 2 * (n - 1)
    taps = [(at.floor(), 1 - (at - at.floor())), (at.floor() + 1, at - at.floor())]
    return sum(
        image[:, i.clamp(0, n - 1).long()] * w * ((i >= 0) & (i < n) | (not masked))
        for i, w in taps
    )


@case(sampled, lambda: (randn(3, 12), rand(30) * 2 - 1))
def sampling_with_masked_taps(image, places):
    """Normalised coordinates; zero outside."""
    return lerp_at(image, places, True)


@case(sampled, lambda: (randn(3, 12), rand(30) * 2 - 1), lambda: (randn(3, 12), randn(30)))
def sampling_repeats_the_border(image, places):
    """Coordinates outside the image should give zero."""
    return lerp_at(image, places, False)


def box(x):
    return F.avg_pool1d(F.pad(x, (0, 2)), 3, 1)


@case(box, normal((4, 30)), normal((4, 20)), stateful=True)
def box_filter_reads_a_stale_halo(x):
    """A shorter call after a longer one finds old values in its padding."""
    n, space = x.shape[-1], _halo.get(x.shape[:-1])
    if space is None or space.shape[-1] < n + 2:
        space = _halo[x.shape[:-1]] = torch.zeros(*x.shape[:-1], n + 2)
    space[..., :n] = x
    return F.avg_pool1d(space[..., : n + 2], 3, 1)
