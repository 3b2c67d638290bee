"""RWKV's time mixing: a softmax over the past, or a recurrence with a running maximum."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import sigmoid
from wider_kernel_cases.parts import held, wide

CHUNK = 32


def wkv(r, k, v, log_decay, bonus):
    steps = torch.arange(k.shape[1])
    lag = (steps[:, None] - steps)[..., None]
    bias = torch.where(lag == 0, bonus, -(lag - 1) * log_decay.exp())
    weights = (wide(k)[:, None] + bias.masked_fill(lag < 0, -torch.inf)).softmax(2)
    return r.sigmoid() * (weights * wide(v)[:, None]).sum(2).to(v.dtype)


def kernel(m, r, k, v, log_decay, bonus):
    decay, outputs = m.exp(log_decay), []
    above, below = torch.zeros_like(k[:, 0]), torch.zeros_like(k[:, 0])
    peak = torch.full_like(above, -1e30)
    for t, (key, value) in enumerate(zip(k.unbind(1), v.unbind(1), strict=True)):
        if m.has("peak-reset-between-chunks") and t == CHUNK:
            peak = torch.zeros_like(peak)
        now = key + bonus
        top = peak.maximum(now)
        old, new = m.exp(peak - top), m.exp(now - top)
        floor = 1e-3 if m.has("eps-in-denominator") else 0.0
        outputs.append(m.div(old * above + new * value, old * below + new + floor))
        if m.has("bonus-kept-in-state"):
            key = now
        elif m.has("decayed-one-step-early"):
            key = key - decay
        top = (peak - decay).maximum(key)
        old, new = m.exp(peak - decay - top), m.exp(key - top)
        above = held(m, old * above + new * value, "accumulator")
        below = (1.0 if m.has("denominator-not-rescaled") else old) * below + new
        below, peak = held(m, below, "accumulator"), top
    return sigmoid(m, r) * m.spill(torch.stack(outputs, 1))


TABLE = [
    (F32, (2, 37, 48), "normal", "eps-in-denominator float16-accumulator decayed-one-step-early"),
    (F32, (1, 45, 70), "wide", "peak-reset-between-chunks bfloat16-intermediate"),
    (F16, (2, 41, 40), "wide", "denominator-not-rescaled bfloat16-accumulator"),
    (BF16, (1, 67, 33), "normal", "bonus-kept-in-state bfloat16-accumulator"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "wkv", dtype, shape, kind)
        log_decay, bonus = inputs.normal(2, shape[-1], dtype=F32)
        args = [inputs.normal(*shape), inputs(*shape), inputs.normal(*shape)]
        yield problem(inputs, [*args, log_decay - 2, bonus / 2], wkv, kernel, faults)
