"""AlphaFold's triangle multiplicative update along outgoing edges, with padded residues."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import sigmoid

EPS = 1e-5


def triangle_update(pair, mask, w_in, w_out, w_gate):
    pair = F.layer_norm(pair, pair.shape[-1:], eps=EPS)
    values, gates = (pair @ w_in).chunk(2, -1)
    left, right = (values * gates.sigmoid() * mask[..., None]).chunk(2, -1)
    mixed = torch.einsum("ikc,jkc->ijc", left, right)
    return (F.layer_norm(mixed, mixed.shape[-1:], eps=EPS) @ w_out) * (pair @ w_gate).sigmoid()


def normalise(m, x):
    mean, variance = m.moments(x)
    if m.has("padding-in-variance"):
        variance = variance + mean.square() * (-x.shape[-1] % 16 / x.shape[-1])
    return m.narrow((x - mean) * m.rsqrt(variance + (1e-6 if m.has("wrong-eps") else EPS)))


def kernel(m, pair, mask, w_in, w_out, w_gate):
    normed = normalise(m, pair)
    values, gates = m.store(m.matmul(normed, w_in)).chunk(2, -1)
    if m.has("mask-by-row-only"):
        mask = mask[:, :1]
    left, right = m.narrow(values * sigmoid(m, gates) * mask[..., None]).movedim(-1, 0).chunk(2)
    if m.has("incoming-edges"):
        left, right = left.mT, right.mT
    if m.has("last-k-tile-skipped"):
        left, right = (x[..., : x.shape[-1] // 8 * 8] for x in (left, right))
    mixed = m.spill(m.matmul(left, right.mT)).movedim(0, -1)
    gate = m.store(m.matmul(pair if m.has("gate-before-norm") else normed, w_gate))
    return m.store(m.matmul(normalise(m, mixed), w_out)) * sigmoid(m, gate)


TABLE = [
    (F32, (19, 24, 20), "normal", "undeclared-tf32 padding-in-variance mask-by-row-only"),
    (F32, (13, 32, 16), "rows", "wrong-eps float16-intermediate"),
    (F16, (19, 24, 32), "wide", "last-k-tile-skipped bfloat16-operands"),
    (BF16, (15, 40, 24), "normal", "gate-before-norm incoming-edges padding-in-variance"),
]


def problems(seed):
    for dtype, (residues, width, hidden), kind, faults in TABLE:
        inputs = Inputs(seed, "triangle_update", dtype, (residues, width, hidden), kind)
        real = torch.arange(residues) < residues - 2
        sizes = (width, 4 * hidden), (hidden, width), (width, width)
        args = [inputs(residues, residues, width), real[:, None] & real]
        args += [inputs.weight(*size) for size in sizes]
        yield problem(inputs, args, triangle_update, kernel, faults)
