"""Complete IoU and plain IoU between every pair of boxes, as a detector's matcher needs them."""

import math

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

from .parts import wide

EPS = 1e-7


def complete_iou(first, second):
    a, b = wide(first)[:, None], wide(second)[None]
    size_a, size_b = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp_min(0).prod(-1)
    iou = shared / (size_a.prod(-1) + size_b.prod(-1) - shared)
    hull = a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])
    apart = (a[..., :2] + a[..., 2:]) / 2 - (b[..., :2] + b[..., 2:]) / 2
    distance = apart.square().sum(-1) / (hull.square().sum(-1) + EPS)
    turn = (size_a[..., 0] / size_a[..., 1]).atan() - (size_b[..., 0] / size_b[..., 1]).atan()
    v = 4 / math.pi**2 * turn**2
    return (iou - distance - v * v / (1 - iou + v + EPS)).to(first.dtype), iou.to(first.dtype)


def kernel(m, first, second):
    (low_a, high_a), (low_b, high_b) = first[:, None].chunk(2, -1), second[None].chunk(2, -1)
    extra = int(m.has("inclusive-pixels"))
    size_a, size_b = m.store(high_a - low_a + extra), m.store(high_b - low_b + extra)
    sides = m.store(high_a.minimum(high_b) - low_a.maximum(low_b) + extra)
    shared = sides.prod(-1).clamp_min(0)
    if not m.has("area-clamped-not-sides"):
        shared = shared * (sides > 0).all(-1)
    union = size_a.prod(-1) + (size_b.prod(-1) - shared)
    iou = m.spill(m.div(shared, union + (1e-6 if m.has("eps-in-union") else 0)))
    hull = m.store(high_a.maximum(high_b) - low_a.minimum(low_b))
    if m.has("corner-distance"):
        apart = low_a - low_b
    elif m.order in ("serial", "split"):
        apart = ((low_a - low_b) + (high_a - high_b)) / 2
    else:
        apart = (low_a + high_a) / 2 - (low_b + high_b) / 2
    distance = m.spill(m.div(m.store(apart).square().sum(-1), hull.square().sum(-1) + EPS))
    turn = torch.atan2(*size_a.unbind(-1)) - torch.atan2(*size_b.unbind(-1))
    v = m.store(turn * turn * (4 / (3.14 if m.has("short-pi") else math.pi) ** 2))
    weight = m.store(m.div(v, 1 - iou + v + EPS))
    return iou - (distance + weight * v), iou


TABLE = [  # the number is the image's side
    (F32, (100, 37), 1333, "inclusive-pixels short-pi float16-intermediate"),
    (F32, (75, 60), 1, "eps-in-union bfloat16-intermediate"),
    (F16, (90, 41), 640, "area-clamped-not-sides bfloat16-intermediate inclusive-pixels"),
    (BF16, (130, 29), 1, "corner-distance last-column-unwritten"),
]


def problems(seed):
    for dtype, counts, side, faults in TABLE:
        inputs = Inputs(seed, "complete_iou", dtype, counts, "positive")
        args = []
        for count in counts:
            corner = inputs(count, 2, scale=0.6, dtype=F32)
            size = 0.04 + inputs(count, 2, scale=0.36, dtype=F32)
            args.append((torch.cat([corner, corner + size], -1) * side).to(dtype))
        yield problem(inputs, args, complete_iou, kernel, faults)
