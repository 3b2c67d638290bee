"""Cholesky factorisation, and a triangular solve with the factor."""

import math
from functools import partial

import torch
from kernel_cases.common import Inputs, problem, with_numpy
from kernel_cases.machine import F32, F64
from scipy import linalg


def remainder(m, start, left, right, dim):
    """start - sum(left * right), as one sum in the machine's order."""
    terms = torch.cat([start.unsqueeze(dim), -m.operand(left) * m.operand(right)], dim)
    return m.sum(terms, dim).squeeze(dim)


def cholesky_kernel(m, a):
    n = len(a)
    if m.has("jitter-added"):
        a = a + 1e-6 * torch.eye(n, dtype=a.dtype)
    factor = a.triu(1) if m.has("upper-triangle-not-cleared") else torch.zeros_like(a)
    for k in range(n):
        done = k - 1 if m.has("last-update-skipped") and k == n - 1 else k
        column = remainder(m, a[k:, k], factor[k:, :done], factor[k, :done], -1)
        factor[k:, k] = m.spill(column * m.rsqrt(column[:1]))
    return factor


def solve(factor, b):
    return torch.linalg.solve_triangular(factor, b, upper=False)


def solve_kernel(m, factor, b):
    x = torch.zeros_like(b)
    for k in range(len(factor)):
        start = 32 if m.has("first-panel-skipped") and k >= 32 else 0
        row = remainder(m, b[k], factor[k, start:k, None], x[start:k], 0)
        x[k] = m.spill(row if m.has("unit-diagonal") else m.div(row, factor[k, k]))
    return x


OPS = {
    "cholesky": (torch.linalg.cholesky, cholesky_kernel, linalg.cholesky),
    "solve_triangular": (solve, solve_kernel, linalg.solve_triangular),
}

# The order, then the condition number of the matrix that is factorised.
TABLE = [
    ("cholesky", F32, 48, 1e2, "undeclared-tf32 last-update-skipped upper-triangle-not-cleared"),
    ("cholesky", F64, 40, 1e5, "float32-intermediate jitter-added"),
    ("solve_triangular", F32, 48, 1e3, "bfloat16-operands first-panel-skipped one-wrong-element"),
    ("solve_triangular", F64, 40, 1e6, "float32-accumulator unit-diagonal"),
]


def problems(seed):
    for op, dtype, n, condition, faults in TABLE:
        inputs = Inputs(seed, op, dtype, (n, n), tag=f"cond{condition:.0f}")
        basis = torch.linalg.qr(inputs(n, n, dtype=F64)).Q
        a = basis * torch.logspace(0, -math.log10(condition), n, dtype=F64) @ basis.T
        a = (a + a.T) / 2
        if op == "cholesky":
            args = [a.to(dtype)]
        else:
            args = [torch.linalg.cholesky(a).to(dtype), inputs(n, 24)]
        reference, kernel, in_scipy = OPS[op]
        correct = {"scipy": with_numpy(partial(in_scipy, lower=True))}
        yield problem(inputs, args, reference, kernel, faults, correct=correct)
