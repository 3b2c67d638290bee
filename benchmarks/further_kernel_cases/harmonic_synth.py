"""A bank of harmonic oscillators, as in DDSP. The pitch is never narrower than float32."""

import math

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64, running_sum
from more_kernel_cases.parts import doubling_scan
from wider_kernel_cases.parts import held, wide

RATE, HOP = 16000, 40


def synthesise(pitch, amplitudes):
    harmonics = torch.arange(1, amplitudes.shape[-1] + 1)
    ramp = torch.arange(HOP, dtype=pitch.dtype)[:, None] / HOP
    knots = wide(amplitudes)[:, :, None]
    envelope = (knots[:, :-1] * (1 - ramp) + knots[:, 1:] * ramp).flatten(1, 2)
    pitch = pitch.repeat_interleave(HOP, 1)[..., None]
    phase = (2 * math.pi * pitch / RATE).cumsum(1) * harmonics
    audible = pitch * harmonics < RATE / 2
    return (envelope * audible * phase.sin()).sum(-1).to(amplitudes.dtype)


def cycles(m, pitch):
    """The phase in turns: scanned within each frame, with a carry that wraps."""
    steps = m.div(pitch, RATE)[..., None].expand(-1, -1, HOP)
    within = doubling_scan(torch.add, steps) if m.order != "serial" else running_sum(steps)
    carry, frames = torch.zeros_like(pitch[:, :1]), []
    for frame in within.unbind(1):
        frames.append(carry + frame)
        last = -2 if m.has("carry-one-short") else -1
        carry = held(m, frames[-1][:, last, None].frac(), "accumulator")
    turns = torch.stack(frames, 1)
    return (turns - steps if m.has("exclusive-scan") else turns).frac()


def kernel(m, pitch, amplitudes):
    harmonics = torch.arange(1, amplitudes.shape[-1] + 1)
    turns = cycles(m, pitch)[..., None] * harmonics
    tau = 6.28 if m.has("short-pi") else m.constant(2 * math.pi)
    wave = (tau * (turns - turns.round())).sin()
    wave = m.approximate(wave) if m.fast else wave
    ramp = torch.arange(HOP, dtype=pitch.dtype)[:, None] / (HOP - m.has("ramp-reaches-next-knot"))
    knots = amplitudes[:, :, None]
    envelope = m.spill(knots[:, :-1] + ramp * (knots[:, 1:] - knots[:, :-1]))
    tested = harmonics - 1 if m.has("nyquist-off-by-one") else harmonics
    audible = pitch[..., None, None] * tested < RATE / 2
    return m.sum(envelope * audible * wave)[..., 0].flatten(1)


TABLE = [
    (F32, (6, 7, 24), "positive", "nyquist-off-by-one float16-accumulator ramp-reaches-next-knot"),
    (F64, (4, 9, 17), "gain", "float32-constant float32-intermediate short-pi"),
    (F16, (8, 5, 30), "gain", "carry-one-short bfloat16-intermediate short-pi"),
    (BF16, (5, 8, 20), "positive", "exclusive-scan ramp-reaches-next-knot"),
]


def problems(seed):
    for dtype, (batch, frames, harmonics), kind, faults in TABLE:
        inputs = Inputs(seed, "harmonic_synth", dtype, (batch, frames, harmonics), kind)
        # Odd numbers of hertz above 125, so that no harmonic lies on the Nyquist frequency.
        pitch = 151 + 2 * inputs.indices(batch * frames, 200).view(batch, frames)
        amplitudes = inputs(batch, frames + 1, harmonics) / torch.arange(1, harmonics + 1)
        args = [pitch.to(torch.promote_types(dtype, F32)), amplitudes]
        yield problem(inputs, args, synthesise, kernel, faults)
