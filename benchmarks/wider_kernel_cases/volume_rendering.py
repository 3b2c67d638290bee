"""Compositing along rays, as in NeRF: colour on a white background, depth and opacity."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, running_sum
from more_kernel_cases.parts import dot, doubling_scan

from .parts import shifted, wide

WARP = 32


def render(density, colours, edges):
    t = wide(edges)
    alpha = 1 - torch.exp(-wide(density) * t.diff())
    weights = alpha * F.pad(1 - alpha[:, :-1], (1, 0), value=1.0).cumprod(-1)
    opacity = weights.sum(-1)
    colour = (weights[..., None] * wide(colours)).sum(1) + (1 - opacity[:, None])
    depth = (weights * (t[:, 1:] + t[:, :-1]) / 2).sum(-1)
    return tuple(out.to(density.dtype) for out in (colour, depth, opacity))


def optical_depth(m, thickness):
    """An inclusive sum: each warp scans its samples and passes a carry on."""
    carry, done = 0.0, []
    for tile in thickness.split(WARP, -1):
        own = running_sum(tile) if m.order == "serial" else doubling_scan(torch.add, tile)
        done.append(carry + own)
        carry = (own if m.has("carry-overwritten") else done[-1])[:, -1:]
    return torch.cat(done, -1)


def kernel(m, density, colours, edges):
    thickness = m.store(density * edges.diff())
    through = optical_depth(m, thickness)
    light = m.store(m.exp(-(through if m.has("inclusive-scan") else shifted(through, 1))))
    alpha = 1 - m.exp(-thickness) if m.streaming else -(-thickness).expm1()
    if m.has("alpha-clamped"):
        alpha = alpha.clamp_max(0.99)
    weights = m.spill(light * m.store(alpha))
    if m.has("stops-early"):
        weights = weights * (light > 1e-3)
    middles = edges[:, :-1] if m.has("depth-from-near-edge") else (edges[:, 1:] + edges[:, :-1]) / 2
    opacity = m.sum(weights)
    colour = dot(m, weights[..., None], colours, 1)[:, 0] + (1 - m.store(opacity))
    return colour, dot(m, weights, middles)[:, 0], opacity[:, 0]


TABLE = [  # the number scales the density
    (F32, (500, 70), "positive", 4.0, "stops-early float16-intermediate depth-from-near-edge"),
    (F32, (400, 48), "heavy", 1.5, "alpha-clamped dropped-tail"),
    (F16, (450, 100), "positive", 1.0, "carry-overwritten bfloat16-accumulator dropped-tail"),
    (BF16, (333, 90), "heavy", 0.6, "inclusive-scan depth-from-near-edge"),
]


def problems(seed):
    for dtype, (rays, samples), kind, scale, faults in TABLE:
        inputs = Inputs(seed, "volume_rendering", dtype, (rays, samples), kind)
        jitter = inputs(rays, samples + 1, kind="positive", scale=0.5, dtype=F32)
        args = [
            inputs(rays, samples, scale=scale).abs(),
            inputs(rays, samples, 3, kind="positive"),
            2 + (torch.arange(samples + 1) + jitter) * (4 / samples),
        ]
        yield problem(inputs, args, render, kernel, faults)
