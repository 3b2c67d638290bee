"""Rotary embeddings, key caches and sampling."""

import torch
from torch import arange, bfloat16, float16, inf, rand, randint, randn, randperm, tensor

from .kit import as_if_dense, case, normal

_tables, _seen = {}, {}


def rope(x, cos, sin, positions):
    half = cos.shape[-1]
    a, b, c, s = x[..., :half], x[..., half : 2 * half], cos[positions], sin[positions]
    return torch.cat([a * c - b * s, b * c + a * s, x[..., 2 * half :]], -1)


def rope_in(half=8, start=None, dtype=torch.float32, fused=False):
    def build():
        angle = arange(64.0)[:, None] * 100 ** (-arange(half) / half)
        positions = randint(64, (10,)) if start is None else arange(10) + start
        x = randn(3, 10, 48)[..., :16] if fused else randn(3, 10, 16)
        return x.to(dtype), angle.cos().to(dtype), angle.sin().to(dtype), positions

    return build


@case(rope, rope_in(4, dtype=bfloat16))
def rope_as_a_complex_product(x, cos, sin, positions):
    """Partial rotation, with positions that index the tables."""
    half, out = cos.shape[-1], x.clone()
    z = torch.complex(x[..., :half].float(), x[..., half : 2 * half].float())
    z = z * torch.complex(cos.float(), sin.float())[positions]
    out[..., :half], out[..., half : 2 * half] = z.real, z.imag
    return out


@case(rope, rope_in(start=7), rope_in())
def rope_reads_the_first_position_only(x, cos, sin, positions):
    """Packed sequences restart their positions."""
    return rope(x, cos, sin, (positions[0] + arange(len(positions))) % len(cos))


@case(rope, rope_in(), rope_in(4))
def rope_leaves_the_unrotated_part_unwritten(x, cos, sin, positions):
    """Shows when the tables are narrower than half the head."""
    out = rope(x, cos, sin, positions)
    out[..., 2 * cos.shape[-1] :] = 0
    return out


@case(rope, rope_in(), rope_in(fused=True))
def rope_misreads_a_slice_of_fused_qkv(x, cos, sin, positions):
    """Checks the last stride only."""
    return rope(
        as_if_dense(x) if x.stride(-1) == 1 and 0 not in x.stride() else x, cos, sin, positions
    )


def turned(x, angle):
    a, b, c, s = x[..., 0::2], x[..., 1::2], angle.cos(), angle.sin()
    return torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2)


def interleaved(x, positions, rates):
    return turned(x, positions[:, None] * rates)


def turn_in(top):
    return lambda: (randn(12, 16), randint(top, (12,)), 1e4 ** (-arange(8) / 8))


@case(interleaved, turn_in(500))
def interleaved_rope_by_swapping_lanes(x, positions, rates):
    """The rates are half as many as the features."""
    assert x.shape[-1] == 2 * len(rates)
    angle, lane = (positions[:, None] * rates).repeat_interleave(2, -1), arange(x.shape[-1])
    return torch.addcmul(x * angle.cos(), x[..., lane ^ 1], angle.sin() * (lane % 2 * 2 - 1))


@case(interleaved, turn_in(200), turn_in(4000))
def rope_keeps_positions_in_bfloat16(x, positions, rates):
    """Exact up to position 256."""
    return interleaved(x, positions.bfloat16().float(), rates)


def with_base(x, base):
    half = x.shape[-1] // 2
    steps = arange(x.shape[-2], dtype=x.dtype)[:, None]
    return turned(x, steps * base ** (-arange(half, dtype=x.dtype) / half))


@case(with_base, lambda: (randn(2, 12, 16), 10000.0))
def rope_table_cached_by_all_it_depends_on(x, base):
    """A cache with a complete key."""
    n, half = x.shape[-2], x.shape[-1] // 2
    if (n, half, base) not in _tables:
        rates = base ** (-arange(half).double() / half)
        _tables[n, half, base] = (arange(n)[:, None] * rates).float()
    return turned(x, _tables[n, half, base])


@case(with_base, lambda: (randn(2, 12, 16), 1e4), lambda: (randn(2, 12, 32), 1e4), stateful=True)
def rope_rates_cached_from_the_first_head_size(x, base):
    """A later call with another head size reuses the first call's spacing."""
    half = x.shape[-1] // 2
    rates = base ** (-arange(half) / _seen.setdefault("half", half))
    return turned(x, arange(x.shape[-2])[:, None] * rates)


def store(cache, rows, slots):
    live = slots >= 0
    cache[slots[live]] = rows[live]


def slots_in(dead, paired=False):
    def build():
        slots = randperm(31)[:9]
        slots[:dead] = -1
        cache = randn(32, 2, 16)[:, 0] if paired else randn(32, 16)
        return (
            cache.half() if not paired else cache,
            randn(9, 16).to(torch.float32 if paired else float16),
            slots,
        )

    return build


@case(store, slots_in(2))
def cache_store_token_by_token(cache, rows, slots):
    """Slots are distinct, and minus one is padding; returns nothing."""
    for row, slot in zip(rows, slots.tolist(), strict=True):
        if slot >= 0:
            cache[slot] = row


@case(store, slots_in(0), slots_in(2))
def cache_store_writes_padding_tokens(cache, rows, slots):
    """Slot minus one lands on the last row."""
    cache[slots] = rows


@case(store, slots_in(1), slots_in(1, True))
def cache_store_writes_to_a_dense_copy(cache, rows, slots):
    """A strided cache never gets the update."""
    store(cache.contiguous(), rows, slots)


def ring(cache, rows, start):
    assert len(rows) <= len(cache)
    return cache.index_copy(0, (start + arange(len(rows))) % len(cache), rows)


def ring_in(start):
    return lambda: (randn(24, 8), randn(6, 8), start)


@case(ring, ring_in(21))
def ring_append_by_rolling(cache, rows, start):
    """The write wraps round the end."""
    return torch.cat([rows, cache.roll(-start, 0)[len(rows) :]]).roll(start, 0)


@case(ring, ring_in(10), ring_in(21))
def ring_append_does_not_wrap(cache, rows, start):
    """Rows past the end are masked off."""
    return ring(cache, rows[: len(cache) - start % len(cache)], start)


def reorder(cache, parents):
    return cache.copy_(cache[parents])


@case(reorder, lambda: (randn(5, 6, 8), randint(5, (5,))))
def beams_reordered_through_a_copy(cache, parents):
    """In place, with parents that repeat."""
    old = cache.clone()
    for row, parent in zip(cache, parents.tolist(), strict=True):
        row.copy_(old[parent])
    return cache


@case(
    reorder,
    lambda: (randn(5, 6, 8), tensor([0, 2, 2, 4, 4])),
    lambda: (randn(5, 6, 8), tensor([1, 0, 0, 2, 3])),
)
def beams_read_rows_already_replaced(cache, parents):
    """Right while no parent comes before its child."""
    for i, parent in enumerate(parents.tolist()):
        cache[i] = cache[parent].clone()
    return cache


def penalised(logits, history, penalty):
    old = logits.gather(1, history)
    return logits.scatter(1, history, torch.where(old > 0, old / penalty, old * penalty))


def history_in(repeats):
    def build():
        seen = randint(8, (4, 10)) if repeats else rand(4, 60).argsort(1)[:, :10].clone()
        return randn(4, 60), seen, 1.3

    return build


@case(penalised, history_in(True))
def penalty_through_a_bitmap(logits, history, penalty):
    """Token ids may repeat."""
    seen = torch.zeros(logits.shape, dtype=torch.bool).scatter(1, history, True)
    return logits * torch.where(logits > 0, 1 / penalty, penalty).where(seen, 1)


@case(penalised, history_in(False), history_in(True))
def penalty_applied_for_each_occurrence(logits, history, penalty):
    """A repeated token is punished again."""
    for column in history.split(1, 1):
        logits = penalised(logits, column, penalty)
    return logits


def top_k_filter(logits, k):
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -inf)


@case(top_k_filter, lambda: (randn(4, 90).bfloat16(), 7))
def top_k_filter_by_selection(logits, k):
    """Keeps everything that ties with the last."""
    return logits.where(logits >= -(-logits.float()).kthvalue(k, -1, True).values, -inf)


@case(top_k_filter, lambda: (randn(4, 90), 7), lambda: (randn(4, 90).round(), 7))
def top_k_filter_peels_equal_values_together(logits, k):
    """Ties count as one."""
    rest = logits
    for _ in range(k):
        bar = rest.amax(-1, keepdim=True)
        rest = rest.masked_fill(rest == bar, -inf)
    return logits.masked_fill(logits < bar, -inf)


def min_p(probs, share):
    kept = probs * (probs >= share[:, None] * probs.amax(-1, keepdim=True))
    return kept / kept.sum(-1, keepdim=True)


def min_p_in(same):
    return lambda: (randn(4, 70).softmax(-1), torch.full((4,), 0.1) if same else rand(4) / 2)


@case(min_p, min_p_in(False))
def min_p_with_a_reciprocal(probs, share):
    """Probabilities, and shares between zero and one."""
    kept = probs.masked_fill(probs < probs.max(-1, True).values * share[:, None], 0)
    return kept * kept.flip(-1).sum(-1, keepdim=True).reciprocal()


@case(min_p, min_p_in(True), min_p_in(False))
def min_p_reads_the_first_request_only(probs, share):
    """Requests in a batch have their own settings."""
    return min_p(probs, share[:1])


def greedy(logits):
    return logits.argmax(-1)


@case(greedy, normal((6, 300), dtype=float16))
def greedy_in_two_stages(logits):
    """The first of equal maxima wins in both stages."""
    best = [part.max(-1) for part in logits.split(64, -1)]
    block = torch.stack([b.values for b in best], -1).argmax(-1, keepdim=True)
    return (torch.stack([b.indices for b in best], -1).gather(-1, block) + 64 * block)[..., 0]


@case(greedy, normal((6, 300)), normal((16, 2500)))
def greedy_forgets_the_block_offset(logits):
    """Right for a vocabulary of one block."""
    return logits.argmax(-1) % 1024


def token_logprob(logits, tokens, heat):
    return (logits / heat[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def heat_in(heat, scale=1):
    return lambda: (randn(6, 80) * scale, randint(80, (6,)), heat * (0.9 + rand(6) / 10))


@case(token_logprob, heat_in(0.8))
def logprob_without_the_full_row(logits, tokens, heat):
    """Positive temperatures and token ids."""
    z = logits / heat[:, None]
    z = z - z.amax(-1, keepdim=True)
    return z[arange(len(z)), tokens] - sum(p.exp().sum(-1) for p in z.split(32, -1)).log()


@case(token_logprob, heat_in(0.8), heat_in(0.1, 5))
def logprob_is_the_log_of_a_probability(logits, tokens, heat):
    """Unlikely tokens underflow at low temperature."""
    return (logits / heat[:, None]).softmax(-1).gather(1, tokens[:, None])[:, 0].log()


def bucket(edges, draws):
    return torch.searchsorted(edges.contiguous(), draws.contiguous(), right=True)


def edges_in(n):
    return lambda: (randn(n).softmax(0).cumsum(0), rand(40))


@case(bucket, edges_in(50))
def inverse_cdf_by_counting(edges, draws):
    """Right only because the edges are sorted."""
    return (edges <= draws[..., None]).sum(-1)


@case(bucket, edges_in(50), edges_in(700))
def inverse_cdf_bisects_eight_times(edges, draws):
    """Too few steps for over 255 edges."""
    low, high = torch.zeros_like(draws).long(), torch.full(draws.shape, len(edges))
    for _ in range(8):
        mid = (low + high) // 2
        up = (edges[mid.clamp(max=len(edges) - 1)] <= draws) & (low < high)
        low, high = torch.where(up, mid + 1, low), torch.where(up, high, mid)
    return low
