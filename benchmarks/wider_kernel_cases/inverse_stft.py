"""A vocoder's head: from log-magnitudes and phases to a waveform, by overlap and add."""

import math

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import wide

FRAME, HOP, CEILING = 64, 16, 100.0


def waveform(log_magnitude, phase):
    spectrum = torch.polar(wide(log_magnitude).exp().clamp_max(CEILING), wide(phase))
    window = torch.hann_window(FRAME, dtype=wide(phase).dtype)
    return torch.istft(spectrum, FRAME, HOP, window=window).to(phase.dtype)


def overlap_add(m, frames):
    hops = frames.unflatten(-1, (-1, HOP)).unbind(-2)
    layers = [F.pad(hop, (0, 0, i, len(hops) - 1 - i)) for i, hop in enumerate(hops)]
    return m.sum(torch.stack(layers, -1)).flatten(-3)[..., FRAME // 2 : -FRAME // 2]


def kernel(m, log_magnitude, phase):
    magnitude = m.store(m.exp(log_magnitude))
    if not m.has("no-ceiling"):
        magnitude = magnitude.clamp_max(CEILING)
    parts = m.store(torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], -2))
    bins = torch.arange(FRAME // 2 + 1)[:, None]
    angles = (bins * torch.arange(FRAME) % FRAME).double() * (2 * m.constant(math.pi) / FRAME)
    is_single = (bins == 0) | ((bins == FRAME // 2) & (not m.has("nyquist-doubled")))
    basis = torch.cat([f * (2 - is_single.double()) for f in (angles.cos(), -angles.sin())])
    window = torch.hann_window(FRAME, not m.has("symmetric-window"), dtype=F64).to(phase.dtype)
    frames = m.spill(m.matmul(parts.mT, (basis / FRAME).to(phase.dtype))) * window
    envelope = overlap_add(m, window.square().expand(frames.shape[-2:]))
    return m.div(overlap_add(m, frames), 1.5 if m.has("constant-envelope") else envelope)


TABLE = [
    (F32, (3, 75), "normal", "undeclared-tf32 constant-envelope symmetric-window"),
    (F16, (2, 101), "normal", "bfloat16-intermediate nyquist-doubled symmetric-window"),
    (BF16, (4, 58), "gain", "constant-envelope symmetric-window"),
    (F64, (2, 60), "wide", "float32-constant no-ceiling"),
]


def problems(seed):
    for dtype, (batch, frames), kind, faults in TABLE:
        shape = (batch, FRAME // 2 + 1, frames)
        inputs = Inputs(seed, "inverse_stft", dtype, shape, kind)
        args = [inputs(*shape), inputs.normal(*shape, scale=2)]
        yield problem(inputs, args, waveform, kernel, faults)
