"""GELU-gated linear unit with clamped inputs."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug, loss

LIMIT = 3.0


@triton.jit
def short_erf(x):
    t = 1 / (1 + 0.47047 * tl.abs(x))
    y = 1 - t * (0.3480242 + t * (-0.0958798 + t * 0.7478556)) * tl.exp(-x * x)
    return tl.where(x < 0, -y, y)


@triton.jit
def geglu_kernel(X, Y, n, limit, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    gate = tl.load(X + row * 2 * n + cols, cols < n, 0.0)
    up = tl.load(X + row * 2 * n + n + cols, cols < n, 0.0)
    if FAULT == "halves_swapped":
        gate, up = up, gate
    gate = tl.minimum(gate, limit)
    if FAULT == "gate_clamped_below":
        gate = tl.maximum(gate, -limit)
    z = gate if FAULT == "no_root_two" else gate * 0.7071067811865476
    erf = short_erf(z) if FAULT == "three_term_erf" else tl.erf(z)
    y = 0.5 * gate * (1 + erf) * tl.clamp(up, -limit, limit)
    tl.store(Y + row * n + cols, y, cols < n)


def geglu(fault, x):
    y = torch.zeros(len(x), x.shape[1] // 2)
    geglu_kernel[(len(x),)](x, y, y.shape[1], LIMIT, 128, fault)
    return y


def geglu_reference(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)


GEGLU = Kernel(
    "geglu",
    lambda: (1.5 * torch.randn(35, 220),),
    geglu_reference,
    geglu,
    {
        "halves_swapped": bug("The gate and the value are swapped.", "layout"),
        "gate_clamped_below": bug("The gate is clamped from below as well.", "formula element"),
        "no_root_two": bug("The argument of erf is not divided by sqrt(2).", "formula scale"),
        "three_term_erf": loss("erf is a three-term fit, good to 2e-5.", "approximate-math"),
    },
)

KERNELS = [GEGLU]
