"""One step of FTRL-Proximal: the sparse weights, the linear term and the squared gradients."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from wider_kernel_cases.parts import wide

from .parts import sqrt

RATE, BETA, L1, L2 = 0.05, 1.0, 0.3, 0.01


def solve(linear, squares):
    shrunk = (linear.sign() * L1 - linear) / ((BETA + squares.sqrt()) / RATE + 2 * L2)
    return torch.where(linear.abs() > L1, shrunk, 0.0)


def ftrl(grad, weight, linear, squares):
    grad = wide(grad)
    new_squares = squares + grad**2
    linear = linear + grad - (new_squares.sqrt() - squares.sqrt()) / RATE * weight
    return solve(linear, new_squares), linear, new_squares


def kernel(m, grad, weight, linear, squares):
    square = m.spill(grad * grad)
    new_squares = squares + square
    root, old_root = sqrt(m, new_squares), sqrt(m, squares)
    growth = m.div(square, root + old_root) if m.streaming else root - old_root
    change = grad - m.div(growth, RATE) * weight
    if m.has("correction-sign"):
        change = 2 * grad - change
    before, linear = linear, linear + m.spill(change)
    root = old_root if m.has("stale-accumulator") else root
    curvature = m.div(BETA + root, RATE) + (1 if m.has("l2-not-doubled") else 2) * L2
    excess = linear.clamp(-L1, L1) - linear
    if m.has("threshold-on-old-linear"):
        excess = (linear.sign() * L1 - linear) * (before.abs() > L1)
    new_weight = m.div(excess, curvature)
    if m.has("zeroed-weights-not-stored"):
        new_weight = torch.where(excess == 0, weight, new_weight)
    if m.has("vector-tail-skipped"):
        whole = weight.numel() // 4 * 4
        new_weight.view(-1)[whole:] = weight.view(-1)[whole:]
    return new_weight, linear, new_squares


TABLE = [
    (F32, (101, 31), "normal", "l2-not-doubled float16-intermediate vector-tail-skipped"),
    (F32, (200, 16), "rows", "threshold-on-old-linear bfloat16-intermediate"),
    (F16, (3001,), "normal", "stale-accumulator bfloat16-intermediate l2-not-doubled"),
    (BF16, (75, 40), "heavy", "correction-sign zeroed-weights-not-stored"),
]


def problems(seed):
    """The gradient comes in the dtype; the weights and the optimiser's state are float32."""
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "ftrl", dtype, shape, kind)
        linear = inputs.normal(*shape, scale=2, dtype=F32)
        squares = 0.1 + inputs(*shape, kind="positive", scale=4, dtype=F32)
        args = [inputs(*shape), solve(linear, squares), linear, squares]
        yield problem(inputs, args, ftrl, kernel, faults, out_dtype=F32)
