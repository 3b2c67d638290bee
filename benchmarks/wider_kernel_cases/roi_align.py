"""RoIAlign with half-pixel centres. The boxes are float32 whatever the features' dtype."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

from .parts import held, wide

BINS, SAMPLES, STRIDE = 7, 2, 8
POINTS = BINS * SAMPLES


def roi_align(features, boxes, images):
    height, width = features.shape[-2:]
    steps = (torch.arange(POINTS, dtype=boxes.dtype) + 0.5) / POINTS
    x1, y1, x2, y2 = (boxes / STRIDE)[..., None].unbind(1)
    xs = (x1 + (x2 - x1) * steps) / width * 2 - 1
    ys = (y1 + (y2 - y1) * steps) / height * 2 - 1
    grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[..., None]), -1)
    sampled = F.grid_sample(wide(features)[images], grid, "bilinear", "border", False)
    return F.avg_pool2d(sampled, SAMPLES).to(features.dtype)


def neighbours(m, start, end, size):
    """Along one axis: the two pixels around each sample, and their weights."""
    start, end = (
        t[:, None] / STRIDE - (0 if m.has("no-half-pixel") else 0.5) for t in (start, end)
    )
    extent = (end - start).clamp_min(1) if m.has("at-least-one-pixel") else end - start
    step, point = m.div(extent, BINS), torch.arange(POINTS)
    if m.streaming or m.salt:
        # Through coordinates between -1 and 1, as a back end that lowers to a grid sampler does.
        unit = size / (2 * m.prescale)
        at = m.div(start + 0.5 + (point + 0.5) * (step / SAMPLES), unit) - m.prescale
        at = (at + m.prescale) * unit - 0.5
    else:
        at = start + point // SAMPLES * step + (point % SAMPLES + 0.5) * step / SAMPLES
    at = held(m, at).clamp_min(0)
    low = at.floor().long().clamp_max(size - 1)
    high = (low + 1) % size if m.has("edge-wraps") else (low + 1).clamp_max(size - 1)
    return (low, 1 - (at - low)), (high, at - low)


def kernel(m, features, boxes, images):
    if m.has("last-box-reads-first-image"):
        images = F.pad(images[:-1], (0, 1))
    pixels, (height, width) = features.permute(0, 2, 3, 1), features.shape[-2:]
    corners = [
        pixels[images[:, None, None], y[..., None], x[:, None]]
        * (down[..., None] * across[:, None])[..., None]
        for y, down in neighbours(m, boxes[:, 1], boxes[:, 3], height)
        for x, across in neighbours(m, boxes[:, 0], boxes[:, 2], width)
    ]
    sampled = m.store(m.sum(torch.stack(corners, -1))[..., 0])
    cells = sampled.unflatten(2, (BINS, SAMPLES)).unflatten(1, (BINS, SAMPLES))
    return m.mean(cells.permute(0, 5, 1, 3, 2, 4).flatten(-2))[..., 0]


TABLE = [
    (F32, (2, 8, 25, 38), "normal", "at-least-one-pixel float16-intermediate edge-wraps"),
    (F16, (2, 6, 50, 67), "normal", "float16-intermediate last-box-reads-first-image"),
    (BF16, (3, 10, 19, 21), "positive", "no-half-pixel edge-wraps"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "roi_align", dtype, shape, kind)
        size = torch.tensor([shape[3], shape[2]]) * STRIDE
        centres = inputs(30, 2, kind="positive", dtype=F32) * size
        reach = 2 + inputs(30, 2, kind="positive", dtype=F32) ** 2 * size / 3
        boxes = torch.cat([(centres - reach).clamp_min(0), (centres + reach).minimum(size)], -1)
        args = [inputs(*shape), boxes, torch.arange(30) * shape[0] // 30]
        yield problem(inputs, args, roi_align, kernel, faults)
