"""Flash attention with grouped heads and a window, and split decoding from a paged cache."""

import torch
import triton
import triton.language as tl

from .common import Kernel, bug, keep_bits, loss, wide

WINDOW = 48
PAGE, SPLITS, CAP = 16, 2, 10.0


@triton.jit
def flash_kernel(
    Q, K, V, Out, heads, kv_heads, m, n, d, scale, window, TILE: tl.constexpr, FAULT: tl.constexpr
):
    head = tl.program_id(1)
    kv = head % kv_heads if FAULT == "heads_modulo" else head // (heads // kv_heads)
    lanes = tl.arange(0, TILE)
    rows, dims = (tl.program_id(0) * TILE + lanes)[:, None], lanes[None, :]
    at, inside = (head * m + rows) * d + dims, (rows < m) & (dims < d)
    q = tl.load(Q + at, inside, 0.0)
    place = rows if FAULT == "top_left" else rows + n - m
    top, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, n, TILE):
        keys = (start + lanes)[:, None]
        kv_at, kv_inside = (kv * n + keys) * d + dims, (keys < n) & (dims < d)
        scores = tl.dot(q, tl.trans(tl.load(K + kv_at, kv_inside, 0.0))) * scale
        age = place - (start + lanes)[None, :]
        near = age <= window if FAULT == "window_edge" else age < window
        scores = tl.where((age >= 0) & near, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        if FAULT != "stale_accumulator":
            acc *= shrink[:, None]
        if FAULT == "float8_weights":
            p = keep_bits(p, 3)
        acc += tl.dot(p.to(tl.float16), tl.load(V + kv_at, kv_inside, 0.0))
        top = new_top
    tl.store(Out + at, acc / total[:, None], inside)


def flash(fault, q, k, v):
    (heads, m, d), (kv_heads, n, _) = q.shape, k.shape
    out, scale = torch.zeros_like(q), (32 if fault == "padded_head_size" else d) ** -0.5
    grid = triton.cdiv(m, 32), heads
    flash_kernel[grid](q, k, v, out, heads, kv_heads, m, n, d, scale, WINDOW, 32, fault)
    return out


def flash_reference(q, k, v):
    (heads, m, d), (kv_heads, n, _) = q.shape, k.shape
    k, v = (wide(t).repeat_interleave(heads // kv_heads, 0) for t in (k, v))
    age = torch.arange(n - m, n)[:, None] - torch.arange(n)
    scores = (wide(q) @ k.mT * d**-0.5).masked_fill((age < 0) | (age >= WINDOW), -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype)


FLASH = Kernel(
    "flash_attention",
    lambda: (torch.randn(6, 53, 24).half(), *(torch.randn(2, 75, 24).half() for _ in "kv")),
    flash_reference,
    flash,
    {
        "heads_modulo": bug("Query heads map to KV heads by remainder.", "layout index block row"),
        "top_left": bug("The causal mask ignores the cached prefix.", "formula index terms"),
        "window_edge": bug(
            "The window holds one key too many.", "formula index terms row tail block"
        ),
        "stale_accumulator": bug("The output is not rescaled when the max rises.", "formula row"),
        "padded_head_size": bug("The scores are scaled by the padded head size.", "scale formula"),
        "float8_weights": loss(
            "The weights keep three fraction bits, as in float8.",
            "float8",
        ),
    },
)


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap), in float64 so that nothing cancels."""
    return (cap * (2 / (1 + tl.exp(-2 * x.to(tl.float64) / cap)) - 1)).to(tl.float32)


@triton.jit
def decode_kernel(
    Q, K, V, Table, Length, Part, Lse, heads, width, scale, cap,
    D: tl.constexpr, PAGE: tl.constexpr, SPLITS: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    query, split = tl.program_id(0), tl.program_id(1)
    sequence, dims, slots = query // heads, tl.arange(0, D), tl.arange(0, PAGE)
    q, length = tl.load(Q + query * D + dims), tl.load(Length + sequence)
    top, total, acc = -1e30, 0.0, tl.zeros([D], tl.float32)
    for page in range(split, tl.cdiv(length, PAGE), SPLITS):
        if FAULT == "pages_in_a_run":
            frame = (tl.load(Table + sequence * width) + page) % (
                tl.num_programs(0) // heads * width
            )
        else:
            frame = tl.load(Table + sequence * width + page)
        at = (frame * PAGE + slots[:, None]) * D + dims[None, :]
        scores = tl.sum(tl.load(K + at) * q[None, :], 1) * scale
        live = page * PAGE + slots < length
        if FAULT == "cap_after_mask":
            scores = soft_cap(tl.where(live, scores, -float("inf")), cap)
        else:
            scores = tl.where(live, soft_cap(scores, cap), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        p, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * shrink + tl.sum(p)
        acc = acc * shrink + tl.sum(p[:, None] * tl.load(V + at), 0)
        top = new_top
    tl.store(Part + (query * SPLITS + split) * D + dims, acc / total)
    log_total = tl.log2(total) if FAULT == "mixed_bases" else tl.log(total)
    tl.store(Lse + query * SPLITS + split, top + log_total)


@triton.jit
def merge_kernel(Part, Lse, Out, D: tl.constexpr, SPLITS: tl.constexpr, FAULT: tl.constexpr):
    query, dims = tl.program_id(0), tl.arange(0, D)
    splits = query * SPLITS + tl.arange(0, SPLITS)
    lse = tl.load(Lse + splits).to(tl.float32)
    weights = tl.exp(lse - tl.max(lse))
    if FAULT == "plain_average":
        weights = tl.full([SPLITS], 1.0, tl.float32)
    parts = tl.load(Part + splits[:, None] * D + dims[None, :])
    tl.store(Out + query * D + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights))


def decode(fault, q, k, v, table, length):
    batch, heads, d = q.shape
    out, part = torch.zeros_like(q), torch.zeros(batch, heads, SPLITS, d)
    lse = torch.zeros(part.shape[:3], dtype=torch.float16 if fault == "half_lse" else q.dtype)
    decode_kernel[batch * heads, SPLITS](
        q, k, v, table, length, part, lse, heads, table.shape[1], d**-0.5, CAP,
        d, PAGE, SPLITS, fault,
    )  # fmt: skip
    merge_kernel[(batch * heads,)](part, lse, out, d, SPLITS, fault)
    return out


def decode_inputs():
    k, v = (torch.randn(25, PAGE, 32) for _ in "kv")
    table, length = torch.randperm(25).view(5, 5), torch.tensor([70, 19, 45, 33, 58])
    return torch.randn(5, 3, 32), k, v, table, length


def decode_reference(q, k, v, table, length):
    k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    scores = CAP * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / CAP)
    dead = torch.arange(k.shape[1]) >= length[:, None, None]
    return scores.masked_fill(dead, -torch.inf).softmax(-1) @ v


DECODE = Kernel(
    "paged_decode",
    decode_inputs,
    decode_reference,
    decode,
    {
        "pages_in_a_run": bug("A sequence's pages are taken to be adjacent.", "layout index"),
        "cap_after_mask": bug(
            "The soft cap follows the mask, so dead slots get weight.", "padding formula terms"
        ),
        "mixed_bases": bug("A split's log-sum-exp mixes bases 2 and e.", "formula"),
        "plain_average": bug("The splits are merged with equal weights.", "formula"),
        "half_lse": loss("The splits' log-sum-exp is kept in float16.", "float16"),
    },
)

KERNELS = [FLASH, DECODE]
