"""A model's first steps: a log-mel spectrogram, a timestep's embedding, and sampling on a grid."""

import math

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F32, F64
from more_kernel_cases.parts import log

FRAME, HOP, HALF = 128, 48, 64


def log_mel(wave, filters):
    window = torch.hann_window(FRAME, dtype=wave.dtype)
    power = torch.stft(wave, FRAME, HOP, window=window, return_complex=True).abs() ** 2
    return (filters @ power).clamp_min(1e-10).log10()


def log_mel_kernel(m, wave, filters):
    mode = "constant" if m.has("zero-padding") else "reflect"
    frames = F.pad(wave, (FRAME // 2, FRAME // 2), mode).unfold(-1, FRAME, HOP)
    window = torch.hann_window(FRAME, not m.has("symmetric-window"), dtype=F64).to(wave.dtype)
    turns = torch.outer(torch.arange(FRAME), torch.arange(FRAME // 2 + 1)) % FRAME
    angles = turns.double() * (2 * math.pi / FRAME)
    real, imag = (
        m.matmul(frames * window, f(angles).to(wave.dtype)) for f in (torch.cos, torch.sin)
    )
    power = m.spill(real * real + imag * imag)
    return log(m, m.matmul(filters, power.mT).clamp_min(1e-10)) * (1 / math.log(10))


def timestep_embedding(steps):
    frequencies = torch.exp(-math.log(10000) * torch.arange(HALF, dtype=steps.dtype) / HALF)
    angles = steps[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def timestep_kernel(m, steps):
    rate = m.constant(-math.log(10000) / (HALF - m.has("divided-by-one-less")))
    angles = steps[:, None] * m.spill(m.exp(torch.arange(HALF, dtype=steps.dtype) * rate))
    waves = [angles.cos(), angles.sin()]
    return torch.cat(waves[::-1] if m.has("sine-first") else waves, -1)


def grid_sample(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


def grid_sample_kernel(m, image, grid):
    size = image.shape[-1]
    at = (grid[0] + 1) * ((size - 1) / 2) if m.has("corners-aligned") else grid[0] * (size / 2)
    at = m.spill(at if m.has("corners-aligned") else at + (size - 1) / 2)
    low = at.trunc() if m.has("truncated-coordinate") else at.floor()
    total = 0
    for corner in torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]):
        index = low.long() + corner
        weight = torch.where(corner == 1, at - low, 1 - (at - low)).prod(-1)
        is_inside = ((index >= 0) & (index < size)).all(-1) | m.has("border-repeated")
        x, y = index.clamp(0, size - 1).unbind(-1)
        total = total + image[..., y, x] * (weight * is_inside)
    return total


LOG_MEL = [
    (F32, (2, 2000), "normal", "symmetric-window undeclared-tf32 zero-padding"),
    (F64, (1, 1000), "heavy", "float32-intermediate"),
]
TIMESTEP = [
    (F32, "divided-by-one-less float16-intermediate sine-first"),
    (F64, "float32-intermediate float32-constant"),
]
GRID = [
    (F32, (1, 8, 40, 40), "truncated-coordinate border-repeated float16-intermediate"),
    (F32, (1, 4, 300, 300), "corners-aligned one-wrong-element"),
    (F64, (1, 4, 20, 20), "float32-intermediate border-repeated"),
]


def problems(seed):
    for dtype, shape, kind, faults in LOG_MEL:
        inputs = Inputs(seed, "log_mel", dtype, shape, kind)
        args = [inputs(*shape), inputs(20, FRAME // 2 + 1, kind="positive") ** 8]
        yield problem(inputs, args, log_mel, log_mel_kernel, faults)
    for dtype, faults in TIMESTEP:
        inputs = Inputs(seed, "timestep", dtype, (32,), "positive")
        yield problem(inputs, [inputs(32, scale=1000)], timestep_embedding, timestep_kernel, faults)
    for dtype, shape, faults in GRID:
        inputs = Inputs(seed, "grid_sample", dtype, shape)
        args = [inputs(*shape), inputs(1, 24, 24, 2, kind="positive") * 2.2 - 1.1]
        yield problem(inputs, args, grid_sample, grid_sample_kernel, faults)
