"""Short iterations: Newton-Schulz as in the Muon optimiser, Sinkhorn, and Hadamard."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64
from more_kernel_cases.parts import dot

A, B, C = 3.4445, -4.7750, 2.0315
STEPS, EPS = 5, 1e-6


def orthogonalise(x):
    x = x / x.norm()
    for _ in range(STEPS):
        gram = x @ x.T
        x = A * x + (B * gram + C * gram @ gram) @ x
    return x


def orthogonalise_kernel(m, x):
    x = m.narrow(x * m.rsqrt(dot(m, x.flatten(), x.flatten())))
    first = 3.4454 if m.has("mistyped") else m.constant(A)
    for _ in range(STEPS - m.has("one-step-short")):
        gram = m.narrow(m.spill(m.matmul(x, x.T)))
        polynomial = m.narrow(m.store(B * gram) + m.store(C * m.matmul(gram, gram)))
        x = m.narrow(m.store(first * x) + m.store(m.matmul(polynomial, x)))
    return x


def sinkhorn(logits):
    x = logits.exp()
    for _ in range(STEPS):
        x = x / (x.sum(-1, keepdim=True) + EPS)
        x = x / (x.sum(-2, keepdim=True) + EPS)
    return x


def sinkhorn_kernel(m, logits):
    x, eps = m.store(m.exp(logits)), 1e-5 if m.has("wrong-eps") else EPS
    for _ in range(STEPS - m.has("one-step-short")):
        for dim in (-2, -1) if m.has("columns-first") else (-1, -2):
            x = m.spill(m.div(x, m.store(m.sum(x, dim) + eps)))
    return x


def hadamard(x):
    matrix = torch.ones(1, 1, dtype=x.dtype)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=x.dtype), matrix)
    return x @ matrix * x.shape[-1] ** -0.5


def hadamard_kernel(m, x):
    """The butterflies are one sum, so they stay in the accumulator's format."""
    width, step = x.shape[-1], 1
    while step < width:
        low, high = x.unflatten(-1, (-1, 2, step)).unbind(-2)
        sign = -1 if m.has("one-stage-flipped") and step == 8 else 1
        x = torch.stack([low + high, sign * (low - high)], -2).flatten(-3)
        step *= 2
    return m.spill(x) * (width - m.has("scale-off-by-one")) ** -0.5


TABLE = [
    (orthogonalise, orthogonalise_kernel, F32, (24, 64), "normal", "mistyped undeclared-tf32"),
    (orthogonalise, orthogonalise_kernel, F64, (16, 32), "heavy", "float32-constant"),
    (orthogonalise, orthogonalise_kernel, BF16, (32, 96), "normal", "one-step-short"),
    (sinkhorn, sinkhorn_kernel, F32, (64, 4, 4), "normal", "wrong-eps one-step-short"),
    (sinkhorn, sinkhorn_kernel, F32, (4, 24, 24), "wide", "columns-first bfloat16-intermediate"),
    (sinkhorn, sinkhorn_kernel, BF16, (4, 16, 16), "wide", "columns-first one-step-short"),
    (hadamard, hadamard_kernel, F32, (16, 512), "offset", "scale-off-by-one float16-intermediate"),
    (hadamard, hadamard_kernel, F16, (16, 256), "heavy", "scale-off-by-one bfloat16-intermediate"),
    (hadamard, hadamard_kernel, BF16, (16, 128), "normal", "one-stage-flipped scale-off-by-one"),
]  # fmt: skip


def problems(seed):
    for reference, kernel, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, reference.__name__, dtype, shape, kind)
        yield problem(inputs, [inputs(*shape)], reference, kernel, faults)
