"""Kernels around one statistic: gradient clipping, a residual with its norm, running moments."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64
from more_kernel_cases.parts import dot

EPS, MOMENTUM = 1e-6, 0.1


def clipped(*grads):
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    return tuple(torch._foreach_mul(grads, (1 / (norm + EPS)).clamp(max=1)))


def clipped_kernel(m, *grads):
    counted = grads[:-1] if m.has("last-tensor-left-out") else grads
    squares = [dot(m, grad.flatten(), grad.flatten()) for grad in counted]
    norm = sum(s.sqrt() for s in squares) if m.has("norms-added") else sum(squares).sqrt()
    factor = m.spill(m.div(1.0, m.store(norm) + EPS)).clamp(max=1)
    return tuple(grad * factor for grad in grads)


def add_and_norm(x, residual, weight):
    total = x + residual
    wide = total.to(torch.promote_types(x.dtype, F32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)
    return (normed * (1 + weight.to(wide.dtype))).to(x.dtype), total


def add_and_norm_kernel(m, x, residual, weight):
    total = m.store(x + residual)
    mean = m.div(dot(m, total, total), x.shape[-1])
    scale = 1 / (mean.sqrt() + EPS) if m.has("eps-outside-root") else m.rsqrt(mean + EPS)
    normed = m.spill(total * scale) * m.store(1 + weight)
    return normed, x if m.has("residual-not-updated") else total


def running_moments(x, mean, variance):
    mean, variance = mean.clone(), variance.clone()
    F.batch_norm(x, mean, variance, training=True, momentum=MOMENTUM)
    return variance, mean


def running_moments_kernel(m, x, mean, variance):
    rows = x.transpose(0, 1).flatten(1)
    centre, spread = (moment[:, 0] for moment in m.moments(rows))
    if not m.has("biased-variance"):
        spread = spread * (rows.shape[-1] / (rows.shape[-1] - 1))
    share = 1 - MOMENTUM if m.has("momentum-reversed") else m.constant(MOMENTUM)
    pairs = (variance, spread), (mean, centre)
    return tuple(m.store((1 - share) * old) + m.store(share * m.spill(new)) for old, new in pairs)


CLIPPED = [
    (F32, (40, 300), "normal", "last-tensor-left-out dropped-tail bfloat16-intermediate"),
    (BF16, (64, 200), "normal", "norms-added bfloat16-accumulator"),
    (F64, (20, 100), "heavy", "float32-accumulator"),
]
ADD_AND_NORM = [
    (F32, (24, 1000), "tiny", "eps-outside-root float16-intermediate dropped-tail"),
    (BF16, (24, 2304), "heavy", "residual-not-updated bfloat16-accumulator"),
    (F16, (24, 600), "rows", "eps-outside-root bfloat16-intermediate dropped-tail"),
]
MOMENTS = [
    (F32, (8, 48, 14, 14), "offset", "biased-variance float16-intermediate"),
    (F64, (4, 32, 5, 5), "normal", "float32-constant biased-variance"),
    (BF16, (16, 64, 10, 10), "wide", "momentum-reversed bfloat16-accumulator"),
]


def problems(seed):
    for dtype, shape, kind, faults in CLIPPED:
        inputs = Inputs(seed, "clipped", dtype, shape, kind)
        args = [inputs(*shape), inputs(shape[0], 7), inputs(shape[0])]
        yield problem(inputs, args, clipped, clipped_kernel, faults)
    for dtype, shape, kind, faults in ADD_AND_NORM:
        inputs = Inputs(seed, "add_and_norm", dtype, shape, kind)
        args = [inputs(*shape), inputs(*shape), inputs.normal(shape[1], scale=0.2)]
        yield problem(inputs, args, add_and_norm, add_and_norm_kernel, faults)
    for dtype, shape, kind, faults in MOMENTS:
        inputs = Inputs(seed, "running_moments", dtype, shape, kind)
        args = [inputs(*shape), inputs.normal(shape[1]), inputs.gain(shape[1])]
        yield problem(inputs, args, running_moments, running_moments_kernel, faults)
