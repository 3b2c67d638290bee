"""Swin's shifted windows with a relative position bias; the kernel indexes instead of rolling."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

from .parts import peak_and_total

WINDOW, SHIFT = 7, 3


def partition(x):
    tiles = x.unflatten(1, (-1, WINDOW)).unflatten(0, (-1, WINDOW)).transpose(1, 2)
    return tiles.flatten(2, 3).flatten(0, 1)


def relative_bias(table):
    y, x = torch.arange(WINDOW**2) // WINDOW, torch.arange(WINDOW**2) % WINDOW
    index = (y[:, None] - y + WINDOW - 1) * (2 * WINDOW - 1) + x[:, None] - x + WINDOW - 1
    return table[:, index]


def regions(height, width, shift):
    y, x = (
        (torch.arange(n) >= n - WINDOW).long() + (torch.arange(n) >= n - shift).long()
        for n in (height, width)
    )
    labels = partition(3 * y[:, None] + x)
    return (labels[:, :, None] != labels[:, None])[:, None]


def shifted_windows(qkv, table):
    height, width, _, heads, depth = qkv.shape
    q, k, v = partition(qkv.roll((-SHIFT, -SHIFT), (0, 1))).permute(2, 0, 3, 1, 4)
    scores = (q * depth**-0.5) @ k.mT + relative_bias(table)
    out = scores.masked_fill(regions(height, width, SHIFT), -torch.inf).softmax(-1) @ v
    out = out.transpose(1, 2).reshape(height // WINDOW, width // WINDOW, WINDOW, WINDOW, -1)
    return out.transpose(1, 2).reshape(height, width, heads * depth).roll((SHIFT, SHIFT), (0, 1))


def kernel(m, qkv, table):
    height, width, _, heads, depth = qkv.shape
    y, x = ((torch.arange(n) + SHIFT) % n for n in (height, width))
    pixels = partition(y[:, None] * width + x)
    q, k, v = qkv.flatten(0, 1)[pixels].permute(2, 0, 3, 1, 4)
    bias = relative_bias(table).mT if m.has("bias-transposed") else relative_bias(table)
    scale = (32 if m.has("scale-from-padded-depth") else depth) ** -0.5
    scores = m.spill(m.matmul(q, k.mT) * scale + bias)
    apart = regions(height, width, SHIFT + m.has("region-off-by-one"))
    if m.has("corner-window-unmasked"):
        apart[-1] = False
    scores = scores.masked_fill(apart, -1e4)
    peak, total = peak_and_total(m, scores)
    mixed = m.div(m.matmul(m.narrow(m.exp(scores - peak)), v), total)
    out = qkv.new_empty(height * width, heads * depth)
    out[pixels] = mixed.transpose(1, 2).flatten(2)
    return out.view(height, width, -1)


TABLE = [
    (F32, (14, 14, 2, 24), "normal", "undeclared-tf32 bias-transposed tile-padded-with-zeros"),
    (F32, (7, 21, 1, 30), "gain", "scale-from-padded-depth float16-intermediate"),
    (F16, (14, 21, 2, 16), "normal", "corner-window-unmasked bfloat16-operands"),
    (BF16, (14, 14, 2, 24), "normal", "region-off-by-one scale-from-padded-depth bias-transposed"),
]


def problems(seed):
    for dtype, (height, width, heads, depth), kind, faults in TABLE:
        inputs = Inputs(seed, "shifted_windows", dtype, (height, width, heads, depth), kind)
        table = inputs.normal(heads, (2 * WINDOW - 1) ** 2, scale=0.2)
        args = [inputs(height, width, 3, heads, depth), table]
        yield problem(inputs, args, shifted_windows, kernel, faults)
