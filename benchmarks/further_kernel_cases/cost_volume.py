"""Optical flow's local cost volume: each pixel against its neighbours in the next frame."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import dot

RADIUS, SLOPE = 3, 0.1
SPAN = 2 * RADIUS + 1


def cost_volume(first, second):
    channels, height, width = first.shape
    patches = F.unfold(second[None], SPAN, padding=RADIUS).view(channels, -1, height, width)
    return F.leaky_relu((first[:, None] * patches).mean(0), SLOPE)


def kernel(m, first, second):
    channels, height, width = first.shape
    dy, dx = torch.arange(SPAN**2) // SPAN - RADIUS, torch.arange(SPAN**2) % SPAN - RADIUS
    if m.has("displacements-transposed"):
        dy, dx = dx, dy
    y = torch.arange(height)[:, None] + dy[:, None, None]
    x = torch.arange(width) + dx[:, None, None]
    address = y * width + x
    inside = (address >= 0) & (address < height * width)
    if m.has("right-bound-inclusive"):
        inside &= (x >= 0) & (x <= width)
    elif m.has("first-pixel-masked"):
        inside &= (x >= 0) & (x < width) & (address > 0)
    elif not m.has("rows-wrap"):
        inside &= (x >= 0) & (x < width)
    neighbours = second.flatten(1)[:, address.clamp(0, height * width - 1)] * inside
    total = dot(m, m.operand(first)[:, None], m.operand(neighbours), 0)[0]
    count = channels + -channels % 8 if m.has("mean-over-padded-channels") else channels
    cost = m.spill(m.div(total, count))
    return cost.maximum(cost * (0.01 if m.has("default-slope") else SLOPE))


TABLE = [
    (F32, (35, 11, 17), "normal", "first-pixel-masked bfloat16-operands dropped-tail"),
    (F32, (20, 9, 13), "heavy", "rows-wrap float16-intermediate"),
    (F16, (196, 6, 9), "positive", "float16-accumulator mean-over-padded-channels"),
    (BF16, (64, 10, 10), "normal", "right-bound-inclusive default-slope displacements-transposed"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "cost_volume", dtype, shape, kind)
        yield problem(inputs, [inputs(*shape), inputs(*shape)], cost_volume, kernel, faults)
