"""Average pooling, and bilinear resizing."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, channels_last, problem
from kernel_cases.machine import BF16, F16, F32, F64

WINDOW, STRIDE, PADDING = 7, 2, 3
SIZE = (40, 50)


def pool(x):
    return F.avg_pool2d(x, WINDOW, STRIDE, PADDING, count_include_pad=False)


def windows(x):
    padded = F.pad(x, [PADDING] * 4)
    return padded.unfold(2, WINDOW, STRIDE).unfold(3, WINDOW, STRIDE).flatten(-2)


def pool_kernel(m, x):
    counts = windows(torch.ones_like(x)).sum(-1)
    if m.has("padding-counted"):
        counts = torch.full_like(counts, WINDOW**2)
    return m.div(m.spill(m.sum(windows(x))[..., 0]), counts)


def resize(x):
    return F.interpolate(x, SIZE, mode="bilinear", align_corners=False)


def source_coordinates(m, old, new, dtype):
    index = torch.arange(new, dtype=dtype)
    if m.has("corners-aligned"):
        return index * ((old - 1) / (new - 1))
    if m.has("half-pixel-missing"):
        return index * (old / new)
    if m.order in ("serial", "pairwise") and not m.has("float32-constant"):
        return (index + 0.5) * old / new - 0.5
    return (index + 0.5) * m.constant(old / new) - 0.5


def resize_kernel(m, x):
    for dim in (-1, -2) if m.order in ("library", "serial") else (-2, -1):
        x = x.movedim(dim, -1)
        old = x.shape[-1]
        source = source_coordinates(m, old, SIZE[dim], x.dtype).clamp_min(0)
        low, share = source.long(), m.store(source.frac())
        high = (low + 1) % old if m.has("edge-wraps") else (low + 1).clamp_max(old - 1)
        x = m.store(x[..., low] * m.store(1 - share)) + m.store(x[..., high] * share)
        x = m.spill(x).movedim(-1, dim)
    return x


OPS = {"avg_pool2d": (pool, pool_kernel), "bilinear": (resize, resize_kernel)}

TABLE = [
    ("avg_pool2d", F32, (2, 6, 31, 31), "offset", "padding-counted float16-intermediate"),
    ("avg_pool2d", F64, (1, 6, 32, 32), "heavy", "float32-accumulator dropped-tail"),
    ("avg_pool2d", BF16, (2, 6, 32, 32), "normal", "padding-counted last-row-unwritten"),
    ("bilinear", F32, (1, 4, 17, 23), "normal", "corners-aligned edge-wraps float16-intermediate"),
    ("bilinear", F64, (1, 4, 61, 73), "positive", "float32-constant half-pixel-missing"),
    ("bilinear", F16, (1, 4, 17, 23), "positive", "edge-wraps bfloat16-intermediate"),
]


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        reference, kernel = OPS[op]
        correct = {"channels-last": channels_last(reference)}
        yield problem(inputs, [inputs(*shape)], reference, kernel, faults, correct=correct)
