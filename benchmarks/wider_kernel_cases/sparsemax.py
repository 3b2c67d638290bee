"""Sparsemax: the reference sorts, and the kernel finds the threshold by Michelot's iteration."""

import itertools

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import wide


def sparsemax(x):
    z = wide(x) - wide(x).amax(-1, keepdim=True)
    ordered = z.sort(-1, descending=True).values
    excess = ordered.cumsum(-1) - 1
    support = (ordered * torch.arange(1, x.shape[-1] + 1) > excess).sum(-1, keepdim=True)
    return (z - excess.gather(-1, support - 1) / support).clamp_min(0).to(x.dtype)


def kernel(m, x):
    width = x.shape[-1]
    if m.has("padded-with-zeros"):
        x = F.pad(x, (0, -width % 128))
    z = m.spill(x - x.amax(-1, keepdim=True))
    active = z > -1
    if m.has("support-capped"):
        active &= z >= z.topk(32).values[..., -1:]
    for step in itertools.count(1):
        threshold = m.div(m.sum(z * active) - 1, active.sum(-1, keepdim=True).to(z.dtype))
        left = active & (z > threshold)
        if torch.equal(left, active) or (m.has("four-iterations") and step == 4):
            break
        active = left
    return (z - m.store(threshold)).clamp_min(0)[..., :width]


TABLE = [  # the last number scales the scores, which sets the size of the support
    (F32, (48, 333), "normal", 0.3, "four-iterations float16-intermediate dropped-tail"),
    (F16, (40, 500), "normal", 0.08, "support-capped bfloat16-intermediate"),
    (BF16, (120, 77), "tiny", 15.0, "padded-with-zeros dropped-tail"),
    (F64, (30, 150), "positive", 0.2, "float32-accumulator four-iterations"),
]


def problems(seed):
    for dtype, shape, kind, scale, faults in TABLE:
        inputs = Inputs(seed, "sparsemax", dtype, shape, kind)
        yield problem(inputs, [inputs(*shape, scale=scale)], sparsemax, kernel, faults)
