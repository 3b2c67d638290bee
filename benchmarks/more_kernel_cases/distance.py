"""Cosine similarity and Euclidean distance between every pair of rows."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem, with_numpy
from kernel_cases.machine import BF16, F16, F32, F64
from scipy.spatial import distance

from .parts import dot


def cosine(a, b):
    return F.cosine_similarity(a[:, None], b[None], dim=-1)


def cosine_by_matmul(a, b):
    return F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T


def cosine_kernel(m, a, b):
    eps = 1e-6 if m.has("eps-inside-sqrt") else 0.0
    scale_a, scale_b = (m.spill(m.rsqrt(m.store(dot(m, x, x)) + eps)) for x in (a, b))
    if m.has("norms-of-wrong-side"):
        scale_a, scale_b = scale_b, scale_a
    if m.order in ("library", "split"):
        return m.matmul(m.narrow(a * scale_a), m.narrow(b * scale_b).T)
    return m.store(m.store(m.matmul(a, b.T)) * scale_a) * scale_b.T


def cdist_kernel(m, a, b):
    differences = m.spill(a[:, None] - b)
    squares = dot(m, differences, differences)[..., 0]
    if m.has("eps-inside-sqrt"):
        squares = squares + 1e-6
    return squares * m.rsqrt(squares) if m.fast else squares.sqrt()


@with_numpy
def scipy_cdist(a, b):
    return distance.cdist(a, b).astype(a.dtype)


OPS = {
    "cosine_similarity": (cosine, cosine_kernel, {"by-matmul": cosine_by_matmul}),
    "cdist": (torch.cdist, cdist_kernel, {"scipy": scipy_cdist}),
}

TABLE = [
    ("cosine_similarity", F32, (40, 200), "rows", "eps-inside-sqrt undeclared-tf32 dropped-tail"),
    ("cosine_similarity", F16, (40, 256), "normal", "norms-of-wrong-side bfloat16-intermediate"),
    ("cosine_similarity", BF16, (32, 1024), "positive", "bfloat16-accumulator one-wrong-element"),
    ("cdist", F32, (48, 100), "normal", "dropped-tail float16-intermediate"),
    ("cdist", F64, (24, 48), "heavy", "eps-inside-sqrt float32-accumulator"),
]


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        reference, kernel, correct = OPS[op]
        args = [inputs(*shape), inputs(*shape)]
        yield problem(inputs, args, reference, kernel, faults, correct=correct)
