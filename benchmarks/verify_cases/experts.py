"""Mixtures of experts, adapters and quantised weights."""

import torch
import torch.nn.functional as F
from torch import arange, bfloat16, float16, rand, randint, randn, randperm, tensor

from .kit import case, normal, padded

_counts, _scales = {}, {}


def gates(logits, k):
    top = logits.softmax(-1).topk(k).values
    return top / top.sum(-1, keepdim=True)


@case(gates, lambda: (randn(12, 8).half(), 2))
def gates_from_the_chosen_logits(logits, k):
    """Selects first, and breaks ties the other way."""
    return logits.float().flip(-1).topk(k).values.softmax(-1).to(logits.dtype)


@case(gates, lambda: (randn(12, 8), 2), lambda: (randn(12, 6) - 1, 2))
def gates_can_choose_a_padding_expert(logits, k):
    """Experts are filled up to eight with logit zero."""
    return gates(padded(logits, 8), k)


def routed(x, weights, ids, gate):
    return (torch.einsum("td,tkdf->tkf", x, weights[ids]) * gate[..., None]).sum(1)


def route_in(hot=False, dtype=torch.float32):
    def build():
        ids = (rand(24, 8) - hot * (arange(8) == 3).float()).argsort(1)[:, :2].clone()
        x, w, gate = randn(24, 16), randn(8, 16, 12), randn(24, 2).softmax(-1)
        return x.to(dtype), w.to(dtype), ids, gate.to(dtype)

    return build


def by_expert(x, weights, ids, gate, capacity=None):
    out = torch.zeros(len(x), weights.shape[-1])
    for e, w in enumerate(weights.float()):
        token, slot = (ids == e).nonzero()[:capacity].unbind(1)
        out.index_add_(0, token, x[token].float() @ w * gate[token, slot, None].float())
    return out.to(x.dtype)


@case(routed, route_in(dtype=bfloat16))
def experts_one_at_a_time(x, weights, ids, gate):
    """Expert ids in range; sums in float32."""
    assert ids.shape == gate.shape and len(ids) == len(x)
    return by_expert(x, weights, ids, gate)


@case(routed, route_in(), route_in(True))
def expert_has_room_for_one_tile(x, weights, ids, gate):
    """A popular expert drops tokens."""
    return by_expert(x, weights, ids, gate, 16)


def grouped(x, weights, sizes):
    return torch.cat([p @ w for p, w in zip(x.split(sizes.tolist()), weights, strict=True)])


def groups(*sizes):
    return lambda: (randn(sum(sizes), 16), randn(len(sizes), 16, 12), tensor(sizes))


@case(grouped, groups(5, 0, 17, 9))
def grouped_product_row_by_row(x, weights, sizes):
    """Group sizes add up to the rows."""
    return (x[:, :, None] * weights.repeat_interleave(sizes, 0)).sum(1)


@case(grouped, groups(5, 3, 14, 9), groups(5, 0, 17, 9))
def grouped_product_trips_on_an_empty_group(x, weights, sizes):
    """The expert counter advances once at each boundary."""
    return grouped(x, weights[: (sizes > 0).sum()], sizes[sizes > 0])


def unpermuted(rows, order):
    return rows[order.argsort()]


@case(unpermuted, lambda: (randn(20, 8).half(), randperm(20)))
def unpermute_by_scattering(rows, order):
    """Right only for a permutation."""
    return torch.zeros_like(rows).index_copy_(0, order, rows)


@case(
    unpermuted,
    lambda: (randn(16, 8), arange(16).view(4, 4).t().flatten()),
    lambda: (randn(16, 8), randperm(16)),
)
def unpermute_applies_the_order_again(rows, order):
    """Right for an order that is its own inverse."""
    return rows[order]


def balance(probs, ids):
    share = F.one_hot(ids, probs.shape[1]).sum((0, 1)).to(probs.dtype) / ids.numel()
    return (share * probs.mean(0)).sum() * probs.shape[1]


def balance_in(tokens):
    return lambda: (randn(tokens, 4).softmax(-1), randint(4, (tokens, 2)))


@case(balance, balance_in(30))
def balance_loss_without_a_histogram(probs, ids):
    """Gathers the mean probability of each choice."""
    return probs.mean(0)[ids].mean() * probs.shape[1]


@case(balance, balance_in(30), balance_in(700))
def balance_loss_counts_in_a_byte(probs, ids):
    """Counters wrap at 256 tokens for an expert."""
    counts = ids.flatten().bincount(minlength=probs.shape[1]).to(torch.uint8)
    return (counts / ids.numel() * probs.mean(0)).sum() * probs.shape[1]


@case(balance, balance_in(30), balance_in(30), stateful=True)
def balance_loss_never_clears_its_histogram(probs, ids):
    """Counts carry over to the next call."""
    counts = _counts.setdefault(probs.shape[1], torch.zeros(probs.shape[1]))
    counts += ids.flatten().bincount(minlength=len(counts))
    return (counts / ids.numel() * probs.mean(0)).sum() * len(counts)


def lora(x, w, down, up, alpha):
    return x @ (w + down @ up * (alpha / down.shape[1]))


def lora_in(rank):
    return lambda: (*normal((10, 32), (32, 24), (32, rank), (rank, 24))(), 16.0)


@case(lora, lora_in(8))
def adapter_without_merging(x, w, down, up, alpha):
    """Another association of the products."""
    return x @ w + (x @ down * (alpha / len(up))) @ up


@case(lora, lora_in(16), lora_in(12))
def adapter_scales_by_the_padded_rank(x, w, down, up, alpha):
    """The rank is rounded up to a tile before alpha is divided."""
    return lora(x, w, padded(down, 16), padded(up.t(), 16).t(), alpha)


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def int4(packed, scales, zeros, group):
    q = nibbles(packed).to(scales.dtype).unflatten(-1, (-1, group))
    return ((q - zeros[..., None]) * scales[..., None]).flatten(-2)


def int4_in(group, symmetric=False):
    def build():
        shape = 6, 128 // group
        zeros = torch.full(shape, 8) if symmetric else randint(16, shape)
        codes = randint(256, (6, 64), dtype=torch.uint8)
        return codes, (rand(shape) / 10 + 0.01).half(), zeros.to(torch.uint8), group

    return build


@case(int4, int4_in(32))
def int4_by_division(packed, scales, zeros, group):
    """The group size ties the codes to the scales."""
    lane = arange(packed.shape[-1] * 2)
    q = packed.long()[..., lane // 2] // 16 ** (lane % 2) % 16
    return ((q - zeros[..., lane // group]) * scales.float()[..., lane // group]).to(scales.dtype)


@case(int4, int4_in(32, True), int4_in(32))
def int4_assumes_a_centred_zero(packed, scales, zeros, group):
    """Wrong for asymmetric checkpoints."""
    return int4(packed, scales, torch.full_like(zeros, 8), group)


@case(int4, int4_in(32), int4_in(16))
def int4_loads_one_scale_for_each_tile(packed, scales, zeros, group):
    """Wrong for groups smaller than the tile of 32."""
    at = arange(scales.shape[-1]) * group // 32 * 32 // group
    return int4(packed, scales[..., at], zeros, group)


def w8a8(a, b, row_scale, column_scale):
    return (a.to(row_scale.dtype) * row_scale[:, None]) @ (b.to(row_scale.dtype) * column_scale)


def w8a8_in(top):
    def build():
        a, b = (randint(-top, top, s, dtype=torch.int8) for s in ((8, 48), (48, 12)))
        return a, b, rand(8) / 50 + 0.001, rand(12) / 50 + 0.001

    return build


@case(w8a8, w8a8_in(127))
def int8_product_scaled_afterwards(a, b, row_scale, column_scale):
    """An exact integer sum, then positive scales."""
    return (a.long() @ b.long()).float() * row_scale[:, None] * column_scale


@case(w8a8, w8a8_in(16), w8a8_in(127))
def int8_product_sums_in_sixteen_bits(a, b, row_scale, column_scale):
    """Full-range codes wrap the accumulator."""
    return (a.long() @ b.long()).short() * row_scale[:, None] * column_scale


def tiles(codes, scales):
    assert scales.shape == tuple(-(-n // 16) for n in codes.shape)
    wide = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    return codes * wide[: len(codes), : codes.shape[1]]


def tiles_in(rows, columns):
    return lambda: (
        randint(-127, 128, (rows, columns), dtype=torch.int8),
        rand(-(-rows // 16), -(-columns // 16)) + 0.1,
    )


@case(tiles, tiles_in(40, 50))
def block_scales_by_index(codes, scales):
    """One scale for each tile of 16 by 16, rounded up."""
    return scales[arange(len(codes))[:, None] // 16, arange(codes.shape[1]) // 16] * codes


@case(tiles, tiles_in(32, 48), tiles_in(32, 40))
def block_scales_with_a_floored_pitch(codes, scales):
    """The pitch of the scales is rounded down."""
    n = codes.shape[1]
    return codes * scales.flatten()[arange(len(codes))[:, None] // 16 * (n // 16) + arange(n) // 16]


def token_scale(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return x / scale, scale


def dead_row():
    return (randn(6, 64) * (arange(6) != 4)[:, None],)


@case(token_scale, dead_row)
def token_scale_from_both_extremes(x):
    """A padding row of zeros meets the floor."""
    top = x.amax(-1, keepdim=True).maximum(-x.amin(-1, keepdim=True)).clamp(min=1e-8)
    return x * (127 / top), top * (1 / 127)


@case(token_scale, normal((6, 64)), dead_row)
def token_scale_has_no_floor(x):
    """A row of zeros gives NaN."""
    scale = x.abs().amax(-1, keepdim=True) / 127
    return x / scale, scale


@case(token_scale, normal((6, 64)), normal((6, 64), scale=0.1), stateful=True)
def token_scale_keeps_an_old_maximum(x):
    """The buffer of the atomic maximum is never reset."""
    top = _scales.setdefault(x.shape[:-1], torch.full((*x.shape[:-1], 1), 1e-8))
    scale = top.copy_(top.maximum(x.abs().amax(-1, keepdim=True))) / 127
    return x / scale, scale


def quantised(x, shift):
    return (x * 2.0**shift).round().clamp(-128, 127).to(torch.int8)


@case(quantised, lambda: (randn(8, 64).to(float16), 4))
def quantise_by_a_magic_number(x, shift):
    """Rounds to even by adding and taking away a large constant."""
    return ((x.float() * 2.0**shift).clamp(-128, 127) + 12582912.0 - 12582912.0).to(torch.int8)


@case(quantised, lambda: (randn(8, 64), 4), lambda: (randn(8, 64) * 6, 4))
def quantise_does_not_saturate(x, shift):
    """Outliers wrap round."""
    return (x * 2.0**shift).round().long().to(torch.int8)


def codebook(x, codes, book):
    return x @ book[codes]


@case(codebook, lambda: (randn(6, 40), randint(16, (40, 12)), randn(16).sort().values))
def codebook_product_by_level(x, codes, book):
    """Sums the activations of each code before it multiplies."""
    return sum(level * (x @ (codes == i).to(x.dtype)) for i, level in enumerate(book))


def sparse(x, values, places):
    w = values.new_zeros(*values.shape[:-1], 4).scatter(-1, places, values)
    return x @ w.flatten(1).t()


@case(sparse, lambda: (randn(6, 32), randn(10, 8, 2), rand(10, 8, 4).argsort(-1)[..., :2].clone()))
def two_of_four_by_gathering(x, values, places):
    """Two distinct places in each four."""
    assert values.shape == places.shape
    return (x[:, places + 4 * arange(values.shape[1])[:, None]] * values).sum((-1, -2))
