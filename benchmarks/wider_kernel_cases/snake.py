"""The backward of BigVGAN's snake activation, whose two parameters are kept as logarithms."""

import torch
from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import dot

EPS = 1e-9


def snake(x, log_alpha, log_beta):
    return x + torch.sin(x * log_alpha.exp()[:, None]) ** 2 / (log_beta.exp()[:, None] + EPS)


def kernel(m, grad, x, log_alpha, log_beta):
    def by_channel(a, b):
        if m.has("last-batch-overwrites"):
            a, b = a[-1:], b[-1:]
        return dot(m, a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1))

    alpha, beta = (m.store(m.exp(p))[:, None] for p in (log_alpha, log_beta))
    inverse = m.store(m.div(1.0, beta + (1e-4 if m.has("wrong-eps") else EPS)))
    angle = m.spill(x * alpha)
    sine = m.store(angle.sin())
    doubled = m.store(2 * sine * m.store(angle.cos()) if m.fast else (2 * angle).sin())
    if m.has("factor-two-missing"):
        doubled = doubled / 2
    d_angle = m.store(m.store(grad * inverse) * doubled)
    d_alpha = m.store(by_channel(d_angle, x)) * (1 if m.has("no-chain-through-exp") else alpha)
    d_beta = -m.store(by_channel(grad, m.store(sine * sine))) * (inverse * inverse * beta)
    return grad + m.store(d_angle * alpha), d_alpha[:, 0], d_beta[:, 0]


TABLE = [
    (F32, (2, 24, 301), "wide", "wrong-eps float16-intermediate dropped-tail"),
    (F32, (3, 40, 90), "tiny", "last-batch-overwrites bfloat16-accumulator"),
    (F16, (2, 32, 250), "normal", "no-chain-through-exp bfloat16-intermediate"),
    (BF16, (2, 20, 700), "normal", "factor-two-missing bfloat16-accumulator dropped-tail"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "snake_backward", dtype, shape, kind)
        logs = [inputs.normal(shape[1], scale=0.4) for _ in range(2)]
        args = [inputs.normal(*shape), inputs(*shape), *logs]
        yield problem(inputs, args, gradients(snake, (0, 1, 2)), kernel, faults)
