"""Attention variants."""

import torch
import torch.nn.functional as F
from torch import arange, bfloat16, float16, inf, randn

from .kit import case, custom, normal, padded


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def online(s, v, block=16):
    """Streaming softmax times values, in float32, safe on tiles that are wholly masked."""
    top, total, out = torch.full((*s.shape[:-1], 1), -inf), 0, 0
    for part, values in zip(s.split(block, -1), v.float().split(block, -2), strict=True):
        new = top.maximum(part.amax(-1, keepdim=True))
        base = new.masked_fill(new == -inf, 0)
        p, fade = (part - base).exp(), (top - base).exp()
        top, total, out = new, total * fade + p.sum(-1, keepdim=True), out * fade + p @ values
    return (out / total).to(v.dtype)


def gqa(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    return scores(q, k).softmax(-1) @ v


def heads(h, g, dtype=torch.float32):
    return normal((2, h, 12, 16), *[(2, g, 20, 16)] * 2, dtype=dtype)


@case(gqa, heads(6, 2, float16))
def gqa_packs_groups_into_rows(q, k, v):
    """Query heads are a multiple of key heads."""
    assert q.shape[1] % k.shape[1] == 0 and k.shape == v.shape and len(q) == len(k)
    rows = q.float().reshape(len(q), k.shape[1], -1, q.shape[-1])
    return online(scores(rows, k.float()), v).reshape(q.shape)


@case(gqa, heads(4, 1), heads(4, 2))
def gqa_maps_heads_by_remainder(q, k, v):
    """Right for one key head or for as many as queries have."""
    at = arange(q.shape[1]) % k.shape[1]
    return gqa(q, k[:, at], v[:, at])


def gaps(q, k):
    return arange(q.shape[-2])[:, None] + k.shape[-2] - q.shape[-2] - arange(k.shape[-2])


def windowed(q, k, v, window):
    gap = gaps(q, k)
    return scores(q, k).masked_fill((gap < 0) | (gap >= window), -inf).softmax(-1) @ v


def window_in(n, window):
    return lambda: (*normal(*[(2, n, 16)] * 3)(), window)


@case(windowed, window_in(40, 9))
def window_online(q, k, v, window):
    """Leading tiles are wholly masked for late rows."""
    gap = gaps(q, k)
    return online(scores(q, k).where((gap >= 0) & (gap < window), -inf), v)


@case(windowed, window_in(24, 32), window_in(50, 32))
def window_is_one_too_wide(q, k, v, window):
    """Shows once the sequence is longer than the window."""
    return windowed(q, k, v, window + 1)


def key_masked(q, k, v, keep):
    return scores(q, k).masked_fill(~keep[:, None], -inf).softmax(-1) @ v


def padding_in(left=False):
    def build():
        keep = arange(48) < torch.tensor([[48], [20], [33]])
        return randn(3, 8, 16), randn(3, 48, 16), randn(3, 48, 16), keep.flip(1) if left else keep

    return build


@case(key_masked, padding_in())
def key_mask_online(q, k, v, keep):
    """Each row needs one kept key."""
    return online(scores(q, k).where(keep[:, None], -inf), v)


@case(key_masked, padding_in(), padding_in(True))
def key_mask_becomes_a_length(q, k, v, keep):
    """Assumes that padding is on the right."""
    return key_masked(q, k, v, arange(keep.shape[1]) < keep.sum(1, keepdim=True))


def paged(q, keys, values, table, lengths):
    k, v = keys[table].flatten(1, 2), values[table].flatten(1, 2)
    return key_masked(q[:, None], k, v, arange(k.shape[1]) < lengths[:, None])[:, 0]


def pages(lengths, shuffled=True):
    def build():
        table = (torch.randperm(14) if shuffled else arange(14))[:12].view(3, 4)
        return randn(3, 16), randn(14, 8, 16), randn(14, 8, 16), table, torch.tensor(lengths)

    return build


@case(paged, pages([5, 32, 19]))
def paged_reads_live_pages_only(q, keys, values, table, lengths):
    """A block table, and lengths that fit in it."""
    out = []
    for row, ids, n in zip(q, table, lengths.tolist(), strict=True):
        ids = ids[: -(-n // keys.shape[1])]
        k, v = keys[ids].flatten(0, 1)[:n], values[ids].flatten(0, 1)[:n]
        out.append(online(scores(row[None], k), v, 8))
    return torch.cat(out)


@case(paged, pages([5, 30, 19], False), pages([5, 30, 19]))
def paged_takes_pages_for_neighbours(q, keys, values, table, lengths):
    """Reads only the first entry of each table row."""
    return paged(q, keys, values, (table[:, :1] + arange(table.shape[1])) % len(keys), lengths)


@case(paged, pages([5, 30, 19]), pages([5, 24, 19]))
def paged_loses_a_full_last_page(q, keys, values, table, lengths):
    """The last page holds length modulo page size tokens."""
    size = keys.shape[1]
    return paged(q, keys, values, table, (lengths - 1) // size * size + lengths % size)


def varlen(q, k, v, starts):
    owner = torch.bucketize(arange(len(q)), starts[1:].contiguous(), right=True)
    return scores(q, k).masked_fill(owner[:, None] != owner, -inf).softmax(-1) @ v


def packed(*starts):
    return lambda: (*normal(*[(starts[-1], 16)] * 3)(), torch.tensor(starts, dtype=torch.int32))


@case(varlen, packed(0, 7, 30, 41))
def varlen_by_sequence(q, k, v, starts):
    """Offsets rise from zero to the token count."""
    out = torch.zeros_like(v)
    for a, b in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        if b > a:
            out[a:b] = online(scores(q[a:b], k[a:b]), v[a:b])
    return out


@case(varlen, packed(0, 12, 24, 36), packed(0, 5, 26, 36))
def varlen_assumes_equal_lengths(q, k, v, starts):
    """Divides the tokens evenly among the sequences."""
    return varlen(q, k, v, arange(len(starts)) * len(q) // (len(starts) - 1))


def capped(q, k, v, cap):
    return ((scores(q, k) / cap).tanh() * cap).softmax(-1) @ v


def cap_in(scale):
    return lambda: (*normal(*[(2, 24, 16)] * 3, scale=scale)(), 30.0)


@case(capped, cap_in(1))
def softcap_online(q, k, v, cap):
    """Folds the scale and the cap into the queries."""
    return online((q * (q.shape[-1] ** -0.5 / cap) @ k.mT).tanh() * cap, v)


@case(capped, cap_in(1), cap_in(30))
def softcap_tanh_overflows(q, k, v, cap):
    """Builds tanh from one exponential."""
    e = (2 * scores(q, k) / cap).exp()
    return ((e - 1) / (e + 1) * cap).softmax(-1) @ v


def alibi(q, k, v, slopes):
    return (scores(q, k) - slopes[:, None, None] * gaps(q, k).abs()).softmax(-1) @ v


def alibi_in(rows):
    return lambda: (randn(4, rows, 16), randn(4, 20, 16), randn(4, 20, 16), 0.5 ** arange(1.0, 5))


@case(alibi, alibi_in(20))
def alibi_online(q, k, v, slopes):
    """One positive slope for each head."""
    return online(torch.addcmul(scores(q, k), slopes[:, None, None], -gaps(q, k).abs()), v)


@case(alibi, alibi_in(20), alibi_in(3))
def alibi_forgets_the_cached_prefix(q, k, v, slopes):
    """Counts query positions from zero."""
    gap = arange(q.shape[-2])[:, None] - arange(k.shape[-2])
    return (scores(q, k) - slopes[:, None, None] * gap.abs()).softmax(-1) @ v


def merged(parts, lse):
    return (parts * lse.softmax(0)[..., None]).sum(0)


@case(merged, normal((4, 6, 16), (4, 6)))
def splits_merged_from_the_last(parts, lse):
    """Split-KV reduction with a late division."""
    w = (lse - lse.amax(0)).exp()
    return sum(parts[i] * w[i, :, None] for i in reversed(range(len(w)))) / w.sum(0)[:, None]


@case(merged, normal((4, 6, 16), (4, 6)), normal((3, 6, 16), (3, 6)))
def splits_merged_by_a_halving_tree(parts, lse):
    """Drops a split unless their number is a power of two."""
    while (half := len(lse) // 2) > 0:
        a, b = lse[:half], lse[half : 2 * half]
        parts = parts[:half].lerp(parts[half : 2 * half], (b - a).sigmoid()[..., None])
        lse = a.logaddexp(b)
    return parts[0].clone()


def sunk(q, k, v, sinks):
    s = scores(q, k)
    s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:2], 1)], -1)
    return s.softmax(-1)[..., :-1] @ v


def sink_in(n, dtype=torch.float32):
    return normal((3, 10, 16), (3, n, 16), (3, n, 16), (3,), dtype=dtype)


@case(sunk, sink_in(40, bfloat16))
def sink_as_a_gate(q, k, v, sinks):
    """The sink becomes a sigmoid of the log-sum-exp."""
    s = scores(q.float(), k.float())
    gate = (s.logsumexp(-1) - sinks.float()[:, None]).sigmoid()
    return (online(s, v.float()) * gate[..., None]).to(q.dtype)


@case(sunk, sink_in(40), sink_in(150))
def sink_is_counted_in_each_split(q, k, v, sinks):
    """Long contexts are split, and each split adds the sink."""
    return sunk(q, k, v, sinks + torch.tensor(-(-k.shape[1] // 128)).log())


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def flash_backward(grad, q, k, v):
    s = scores(q, k)
    p = (s - s.amax(-1, keepdim=True)).exp()
    p = p / p.sum(-1, keepdim=True)
    dp = grad @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return ds @ k, ds.mT @ q, p.mT @ grad


@case(plain, normal(*[(2, 20, 16)] * 3, grad=True))
def backward_recomputes_the_weights(q, k, v):
    """Saves no probabilities."""
    assert q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
    return custom(lambda q, k, v: online(scores(q, k), v), flash_backward)(q, k, v)


@case(plain, normal(*[(2, 32, 16)] * 3, grad=True), normal(*[(2, 80, 16)] * 3, grad=True))
def backward_overwrites_the_key_gradient(q, k, v):
    """Only the last tile of queries reaches the keys."""

    def backward(grad, q, k, v):
        dq, _, dv = flash_backward(grad, q, k, v)
        last = (q.shape[-2] - 1) // 64 * 64
        return dq, flash_backward(grad[..., last:, :], q[..., last:, :], k, v)[1], dv

    return custom(plain, backward)(q, k, v)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@case(sdpa, normal(*[(2, 20, 24)] * 3, dtype=bfloat16))
def head_size_padded_to_a_tile(q, k, v):
    """Zeros fill the head; the scale keeps the true size."""
    return online(padded(q.float(), 32) @ padded(k.float(), 32).mT / q.shape[-1] ** 0.5, v)


@case(
    sdpa,
    normal(*[(2, 20, 64)] * 3, dtype=float16),
    normal(*[(2, 20, 64)] * 3, dtype=float16, scale=70),
)
def scores_are_stored_in_half_before_scaling(q, k, v):
    """Outlier activations overflow the raw product."""
    return online((q @ k.mT).float() * q.shape[-1] ** -0.5, v)


def biased(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def bias_in(blocked):
    def build():
        bias = randn(40, 40)
        bias[20:, :blocked] = -inf
        return *normal(*[(2, 40, 16)] * 3)(), bias

    return build


@case(biased, bias_in(18))
def additive_mask_online(q, k, v, bias):
    """The bias holds minus infinity."""
    return online(scores(q, k) + bias, v)


@case(biased, bias_in(3), bias_in(18))
def first_tile_wholly_masked_gives_nan(q, k, v, bias):
    """The running maximum is subtracted while it is still minus infinity."""
    s = scores(q, k) + bias
    first = s[..., :16].amax(-1, keepdim=True)
    return online(s, v) * (first - first).exp()
