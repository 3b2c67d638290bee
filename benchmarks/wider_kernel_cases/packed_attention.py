"""Attention over packed sequences with ALiBi and a sink for each head: output and log-sum-exp."""

import itertools
import math

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import log

from .parts import wide

TILE = 32


def slopes(heads, dtype, first=1):
    return torch.exp2(-8 * torch.arange(first, first + heads, dtype=dtype) / heads)[:, None, None]


def attention(q, k, v, sinks, offsets):
    outputs, totals = [], []
    for start, end in itertools.pairwise(offsets.tolist()):
        queries, keys, values = (wide(t[:, start:end]) for t in (q, k, v))
        distance = torch.arange(end - start)[:, None] - torch.arange(end - start)
        scores = queries @ keys.mT / math.sqrt(q.shape[-1])
        scores = scores - slopes(len(q), scores.dtype) * distance
        scores = scores.masked_fill(distance < 0, -torch.inf)
        scores = torch.cat([scores, wide(sinks)[:, None, None].expand(-1, end - start, 1)], -1)
        outputs.append(scores.softmax(-1)[..., :-1] @ values)
        totals.append(scores.logsumexp(-1))
    return torch.cat(outputs, 1).to(q.dtype), torch.cat(totals, 1).to(q.dtype)


def kernel(m, q, k, v, sinks, offsets):
    """Tiles run over the whole pack, and the sink starts the running maximum and sum."""
    at, scale = torch.arange(q.shape[1]), q.shape[-1] ** -0.5
    first = offsets[torch.searchsorted(offsets, at, right=True) - 1][:, None]
    first = first - int(m.has("previous-sequence-leaks"))
    slope = slopes(len(q), q.dtype, 0 if m.has("slopes-from-zero") else 1)
    sinks = sinks[:, None, None] * (scale if m.has("sink-scaled") else 1)
    peak, total, out = sinks, 1.0, 0.0
    for tile in at.split(TILE):
        distance = at[:, None] - tile
        if m.has("distance-clamped"):
            distance = distance.clamp_max(63)
        scores = m.spill(m.matmul(q, k[:, tile].mT) * scale) - slope * distance
        scores = scores.masked_fill((distance < 0) | (tile < first), -torch.inf)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        rescale, weights = m.exp(peak - new_peak), m.exp(scores - new_peak)
        total = total * (1 if m.has("sum-not-rescaled") else rescale) + m.sum(weights)
        out = out * rescale + m.matmul(m.narrow(weights), v[:, tile])
        peak = new_peak
    logged = total.log2() if m.has("log2-in-statistic") else log(m, total)
    return m.div(out, total), (peak + logged)[..., 0]


TABLE = [
    (F32, (4, 32), (75, 1, 40, 19), "distance-clamped undeclared-tf32 sink-scaled"),
    (F16, (2, 64), (33, 90, 7), "previous-sequence-leaks bfloat16-intermediate"),
    (BF16, (4, 40), (17, 64, 50), "sum-not-rescaled log2-in-statistic"),
    (BF16, (8, 16), (101, 30), "slopes-from-zero distance-clamped"),
]


def problems(seed):
    for dtype, (heads, width), lengths, faults in TABLE:
        shape = (heads, sum(lengths), width)
        inputs = Inputs(seed, "packed_attention", dtype, shape)
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        args = [*(inputs(*shape) for _ in range(3)), inputs(heads), offsets]
        yield problem(inputs, args, attention, kernel, faults)
