"""Diagonally dominant tridiagonal systems, by Thomas's algorithm or parallel cyclic reduction."""

import math

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F16, F32, F64

from .parts import held, shifted, wide


def solve(lower, diagonal, upper, right):
    """The first entry of `lower` and the last of `upper` are not part of the matrix."""
    matrix = diagonal.diag_embed() + lower[:, 1:].diag_embed(-1) + upper[:, :-1].diag_embed(1)
    return torch.linalg.solve(wide(matrix), wide(right)[..., None])[..., 0].to(right.dtype)


def thomas(m, a, b, c, d):
    ratios, values = [0.0], [0.0]
    for i in range(b.shape[1]):
        pivot = b[:, i] - a[:, i] * ratios[-1]
        ratios.append(held(m, m.div(c[:, i], pivot)))
        values.append(m.div(d[:, i] - a[:, i] * values[-1], pivot))
    x = [0.0]
    for ratio, value in zip(ratios[:0:-1], values[:0:-1], strict=True):
        x.append(value - ratio * x[-1])
    return torch.stack(x[:0:-1], 1)


def cyclic_reduction(m, a, b, c, d):
    def neighbour(x, by, fill=0.0):
        return x.roll(by, -1) if m.has("corners-not-masked") else shifted(x, by, fill)

    rounds = math.log2(b.shape[1])
    for i in range(math.floor(rounds) if m.has("rounds-rounded-down") else math.ceil(rounds)):
        step = 2**i
        up, down = (held(m, m.div(x, neighbour(b, s, 1.0))) for x, s in ((a, step), (c, -step)))
        b = b - up * neighbour(c, step) - down * neighbour(a, -step)
        d = d - up * neighbour(d, step) - down * neighbour(d, -step)
        a, c = -up * neighbour(a, step), -down * neighbour(c, -step)
    return m.div(d, b)


def kernel(m, lower, diagonal, upper, right):
    if m.has("lower-band-shifted"):
        lower = shifted(lower, 1)
    if m.has("transposed"):
        lower, upper = shifted(upper, 1), shifted(lower, -1)
    if m.has("eps-on-pivot"):
        diagonal = diagonal + 1e-4
    if m.has("corners-not-masked"):
        return cyclic_reduction(m, lower, diagonal, upper, right)
    lower, upper = shifted(shifted(lower, -1), 1), shifted(shifted(upper, 1), -1)
    is_serial = m.order in ("serial", "split") and not m.has("rounds-rounded-down")
    return (thomas if is_serial else cyclic_reduction)(m, lower, diagonal, upper, right)


TABLE = [  # an implicit diffusion step; the number is its coupling
    (F32, (60, 57), "normal", 8.0, "rounds-rounded-down float16-intermediate eps-on-pivot"),
    (F32, (33, 100), "offset", 0.5, "corners-not-masked bfloat16-intermediate"),
    (F16, (70, 45), "heavy", 2.0, "lower-band-shifted transposed"),
    (F64, (40, 50), "rows", 2.0, "rounds-rounded-down float32-intermediate"),
]


def problems(seed):
    for dtype, shape, kind, coupling, faults in TABLE:
        inputs = Inputs(seed, "tridiagonal", dtype, shape, kind)
        lower, upper = (-inputs.gain(*shape, scale=coupling).abs() for _ in range(2))
        args = [lower, 1 - lower - upper, upper, inputs(*shape)]
        yield problem(inputs, args, solve, kernel, faults)
