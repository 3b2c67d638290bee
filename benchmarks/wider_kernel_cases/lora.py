"""A linear layer serving several LoRA adapters at once, with tokens grouped by adapter."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

RANKS, ALPHA, TILE = (16, 8, 12, 15), 16.0, 16


def lora(x, weight, down, up, adapters):
    """Adapter -1 means none. Slots past an adapter's rank hold an earlier adapter's weights."""
    y = x @ weight
    for i, rank in enumerate(RANKS):
        update = x @ down[i, :, :rank] @ up[i, :rank] * (ALPHA / rank)
        y = torch.where((adapters == i)[:, None], y + update, y)
    return y


def kernel(m, x, weight, down, up, adapters):
    y = m.store(m.matmul(x, weight))
    if m.has("no-adapter-wraps"):
        adapters = adapters % len(RANKS)
    for i, rank in enumerate(RANKS):
        rows = (adapters == i).nonzero()[:, 0]
        if m.has("partial-tile-skipped") and len(rows) > TILE:
            rows = rows[: len(rows) // TILE * TILE]
        used = -(-rank // 8) * 8 if m.has("rank-rounded-up") else rank
        scale = ALPHA / (max(RANKS) if m.has("scale-from-largest-rank") else rank)
        shrunk = m.narrow(m.spill(m.matmul(x[rows], down[i, :, :used]) * scale))
        y[rows] += m.store(m.matmul(shrunk, up[i, :used]))
    return y


TABLE = [
    (F32, (70, 200, 96), "normal", "undeclared-tf32 rank-rounded-up float16-intermediate"),
    (F16, (83, 520, 72), "heavy", "float16-accumulator scale-from-largest-rank"),
    (BF16, (90, 768, 100), "normal", "bfloat16-accumulator partial-tile-skipped"),
    (BF16, (61, 136, 130), "rows", "no-adapter-wraps rank-rounded-up"),
]


def problems(seed):
    for dtype, (tokens, depth, width), kind, faults in TABLE:
        inputs = Inputs(seed, "lora", dtype, (tokens, depth, width), kind)
        args = [
            inputs(tokens, depth),
            inputs.weight(depth, width),
            inputs.normal(len(RANKS), depth, max(RANKS), scale=depth**-0.5),
            inputs.normal(len(RANKS), max(RANKS), width, scale=0.05),
            inputs.indices(tokens, len(RANKS) + 1) - 1,
        ]
        yield problem(inputs, args, lora, kernel, faults)
