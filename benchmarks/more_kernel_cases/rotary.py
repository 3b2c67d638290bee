"""Rotary position embedding, from tables of cosines and sines or from the frequencies."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64


def from_tables(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([-second, first], -1) * sin.repeat(1, 2)


def from_frequencies(x, positions, frequencies):
    angles = positions[:, None] * frequencies
    return from_tables(x, angles.cos(), angles.sin())


def as_complex(x, cos, sin):
    wide = torch.promote_types(x.dtype, F32)
    turned = torch.complex(*x.to(wide).chunk(2, -1)) * torch.complex(cos.to(wide), sin.to(wide))
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def rotate(m, x, cos, sin):
    if m.has("pairs-interleaved"):
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    if m.has("turns-backwards"):
        sin = -sin
    if m.has("last-position-stale"):
        cos, sin = (torch.cat([table[:-1], table[-2:-1]]) for table in (cos, sin))
    a, b = x.chunk(2, -1)
    first = m.spill(a * cos) - m.spill(b * sin)
    return torch.cat([first, m.spill(b * cos) + m.spill(a * sin)], -1)


def frequencies_kernel(m, x, positions, frequencies):
    if m.has("position-off-by-one"):
        positions = positions + 1
    angles = m.spill(positions[:, None] * frequencies)
    cos, sin = angles.cos(), angles.sin()
    if m.fast:
        cos, sin = m.approximate(cos), m.approximate(sin)
    return rotate(m, x, cos, sin)


# Shapes are (heads, length, head size).
TABLE = [
    ("rotary_tables", F32, (2, 96, 64), "heavy",
     "pairs-interleaved float16-intermediate last-position-stale"),
    ("rotary_tables", F16, (2, 96, 64), "normal",
     "turns-backwards bfloat16-intermediate"),
    ("rotary_tables", BF16, (2, 96, 64), "rows",
     "last-position-stale one-wrong-element"),
    ("rotary_frequencies", F32, (2, 128, 32), "normal",
     "position-off-by-one float16-intermediate"),
    ("rotary_frequencies", F64, (2, 128, 32), "normal",
     "float32-intermediate last-position-stale"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        _, length, size = shape
        x, positions = inputs(*shape), torch.arange(length) + 100
        frequencies = 10000 ** -(torch.arange(0, size, 2, dtype=F64) / size)
        if op == "rotary_tables":
            angles = positions[:, None] * frequencies
            args = [x, angles.cos().to(dtype), angles.sin().to(dtype)]
            correct = {"complex": as_complex}
            yield problem(inputs, args, from_tables, rotate, faults, correct=correct)
        else:
            args = [x, positions, frequencies.to(dtype)]
            yield problem(inputs, args, from_frequencies, frequencies_kernel, faults)
