"""Rotary embedding, and a selective scan over packed sequences."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug, loss


@triton.jit
def rotary_kernel(
    X, Past, Frequency, Y, tokens, heads, half,
    HEADS: tl.constexpr, HALF: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    sequence, token = tl.program_id(0), tl.program_id(1)
    head, pair = tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    position = tl.load(Past + (0 if FAULT == "shared_past" else sequence)) + token
    if FAULT == "counts_from_one":
        position += 1
    if FAULT == "half_position":
        position = position.to(tl.float16)
    angle = position.to(tl.float32) * tl.load(Frequency + pair, pair < half, 0.0)
    if FAULT == "short_two_pi":
        angle -= tl.floor(angle / 6.2832) * 6.2832
    cos, sin = tl.cos(angle), tl.sin(angle)
    base = ((sequence * tokens + token) * heads + head) * 2 * half
    first = base + (2 * pair if FAULT == "interleaved" else pair)
    second = first + (1 if FAULT == "interleaved" else half)
    inside = (head < heads) & (pair < half)
    a, b = tl.load(X + first, inside), tl.load(X + second, inside)
    turned = a * cos - b * sin
    if FAULT == "overwritten_half":
        a = turned
    tl.store(Y + first, turned, inside)
    tl.store(Y + second, b * cos + a * sin, inside)


def rotary(fault, x, past, frequency):
    batch, tokens, heads, d = x.shape
    y = torch.zeros_like(x)
    rotary_kernel[batch, tokens](x, past, frequency, y, tokens, heads, d // 2, 4, 32, fault)
    return y


def rotary_inputs():
    frequency = 10000 ** -(torch.arange(20) / 20)
    return torch.randn(3, 13, 3, 40), torch.tensor([17, 2500, 640]), frequency


def rotary_reference(x, past, frequency):
    angle = (past[:, None] + torch.arange(x.shape[1]))[..., None, None] * frequency
    (a, b), cos, sin = x.chunk(2, -1), angle.cos(), angle.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


ROTARY = Kernel(
    "rotary",
    rotary_inputs,
    rotary_reference,
    rotary,
    {
        "interleaved": bug("Neighbours are paired instead of halves.", "layout"),
        "counts_from_one": bug("Positions are one too high.", "index"),
        "shared_past": bug("All sequences use the first one's offset.", "index block row tail"),
        "overwritten_half": bug(
            "The second half is computed from the rotated first.", "formula column block tail"
        ),
        "half_position": loss(
            "Positions pass through float16, which rounds those above 2048.",
            "float16",
        ),
        "short_two_pi": loss("Angles are reduced by a five-digit 2 pi.", "approximate-math"),
    },
)


@triton.jit
def softplus(x, FAULT: tl.constexpr):
    e = tl.exp(x)
    u = 1 + e
    y = tl.log(u)
    if FAULT != "log_of_one_plus":
        y = tl.where(u == 1, e, y * e / (u - 1))  # log1p
    return y


@triton.jit
def scan_kernel(
    X, Dt, Rate, Starts, Y, steps, n, CHUNK: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr
):
    """h = exp(-rate * dt) * h + dt * x, from zero at the start of each sequence."""
    cols = tl.arange(0, BLOCK)
    inside = cols < n
    rate = tl.load(Rate + cols, inside, 0.0)
    h = tl.zeros([BLOCK], tl.float32)
    for start in range(0, steps, CHUNK):
        carry = h
        if FAULT == "carry_not_decayed":
            h = tl.zeros([BLOCK], tl.float32)
        for t in range(start, tl.minimum(start + CHUNK, steps)):
            dt = softplus(tl.load(Dt + t * n + cols, inside, 0.0), FAULT)
            push, decay = dt * tl.load(X + t * n + cols, inside, 0.0), tl.exp(-rate * dt)
            fresh = tl.load(Starts + t)
            if FAULT != "no_reset":
                h, carry = tl.where(fresh, 0.0, h), tl.where(fresh, 0.0, carry)
            before = h
            h = decay * (h + push) if FAULT == "input_decayed" else decay * h + push
            y = before if FAULT == "exclusive" else h
            tl.store(Y + t * n + cols, y + carry if FAULT == "carry_not_decayed" else y, inside)
        if FAULT == "carry_not_decayed":
            h += carry


def scan(fault, x, dt, rate, starts):
    y = torch.zeros_like(x)
    scan_kernel[(1,)](x, dt, rate, starts, y, *x.shape, 16, 32, fault)
    return y


def scan_inputs():
    starts = torch.zeros(45, dtype=torch.bool)
    starts[[0, 27]] = True
    return torch.randn(45, 24), 0.5 * torch.randn(45, 24) - 7, 1 + 63 * torch.rand(24), starts


def scan_reference(x, dt, rate, starts):
    dt, h, states = F.softplus(dt), torch.zeros_like(rate), []
    decay, push = torch.exp(-rate * dt).masked_fill(starts[:, None], 0), dt * x
    for t in range(len(x)):
        h = decay[t] * h + push[t]
        states.append(h)
    return torch.stack(states)


SCAN = Kernel(
    "selective_scan",
    scan_inputs,
    scan_reference,
    scan,
    {
        "no_reset": bug("The state leaks into the next sequence.", "formula terms row block tail"),
        "input_decayed": bug("The decay is applied to the new input too.", "formula index"),
        "exclusive": bug("The state is stored before it is updated.", "index terms formula"),
        "carry_not_decayed": bug(
            "The state carried into a chunk does not decay.", "formula row block tail"
        ),
        "log_of_one_plus": loss(
            "Softplus takes log(1 + e) of a small e.", "unstable-algorithm approximate-math"
        ),
    },
)

KERNELS = [ROTARY, SCAN]
