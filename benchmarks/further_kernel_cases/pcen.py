"""Per-channel energy normalisation of a streamed chunk: the features and the smoother's state."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import log
from wider_kernel_cases.parts import held, wide

EPS, BIAS = 1e-6, 2.0


def pcen(energy, state, rate, alpha, root):
    level, levels = wide(state), []
    for frame in wide(energy).unbind(1):
        level = (1 - rate) * level + rate * frame
        levels.append(level)
    out = (energy / (EPS + torch.stack(levels, 1)) ** alpha + BIAS) ** root - BIAS**root
    return out.to(energy.dtype), level.to(energy.dtype)


def kernel(m, energy, state, rate, alpha, root):
    levels = [energy[:, 0] if m.has("state-ignored") else state]
    if m.has("rate-wraps-with-block"):
        rate = rate[torch.arange(len(rate)) % 64]
    for frame in energy.unbind(1):
        last = levels[-1]
        level = last + rate * (frame - last) if m.fast else (1 - rate) * last + rate * frame
        levels.append(held(m, level, "accumulator"))
    smooth = torch.stack(levels[:-1] if m.has("level-lags") else levels[1:], 1)
    smooth = smooth.clamp_min(EPS) if m.has("eps-as-floor") else smooth + EPS
    gained = energy * m.spill(m.exp(-alpha * log(m, smooth)))
    if m.streaming:  # as in librosa
        out = BIAS**root * (root * (gained / BIAS).log1p()).expm1()
    else:
        out = (gained + BIAS) ** root - BIAS**root
    if m.has("offset-assumes-square-root"):
        out = out + BIAS**root - BIAS**0.5
    return out, levels[-2 if m.has("state-saved-early") else -1]


TABLE = [
    (F32, (5, 16, 80), "normal", "rate-wraps-with-block float16-accumulator state-saved-early"),
    (F32, (7, 13, 40), "tiny", "eps-as-floor bfloat16-intermediate"),
    (F16, (6, 15, 64), "wide", "level-lags bfloat16-accumulator"),
    (BF16, (4, 16, 128), "heavy", "state-ignored offset-assumes-square-root state-saved-early"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "pcen", dtype, shape, kind)
        batch, _, bands = shape
        energy, state = inputs(3, *shape).square().mean(0), inputs(8, batch, bands).square().mean(0)
        rate, alpha, root = inputs(3, bands, kind="positive", dtype=F32)
        args = [energy, state, 0.02 + 0.06 * rate, 0.8 + 0.18 * alpha, 0.4 + 0.2 * root]
        yield problem(inputs, args, pcen, kernel, faults)
