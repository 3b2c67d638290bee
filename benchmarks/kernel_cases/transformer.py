"""A stack of pre-norm transformer layers, where errors compound."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from . import attention
from .activation import gelu_kernel
from .common import Inputs, problem
from .layer_norm import normalise
from .machine import BF16, F16, F32

HEADS = 4


def split_heads(qkv):
    return qkv.unflatten(-1, (3, HEADS, -1)).permute(1, 2, 0, 3)


def transformer(x, w_qkv, w_out, w_up, w_down):
    for qkv, out, up, down in zip(w_qkv, w_out, w_up, w_down, strict=True):
        q, k, v = split_heads(F.layer_norm(x, x.shape[-1:]) @ qkv)
        x = x + attention.written_out(q, k, v).transpose(0, 1).flatten(1) @ out
        x = x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down
    return F.layer_norm(x, x.shape[-1:])


def kernel(machine, x, w_qkv, w_out, w_up, w_down):
    """A fault in the attention mask is in the last layer only; others are in all."""
    for i, (qkv, out, up, down) in enumerate(zip(w_qkv, w_out, w_up, w_down, strict=True)):
        spared = "mask" in (machine.fault or "") and i < len(w_qkv) - 1
        m = replace(machine, fault=None) if spared else machine
        q, k, v = split_heads(m.narrow(m.matmul(m.narrow(normalise(m, x)[0]), qkv)))
        mixed = m.narrow(attention.kernel(m, q, k, v)).transpose(0, 1).flatten(1)
        x = m.store(x + m.store(m.matmul(mixed, out)))
        hidden = m.store(m.matmul(m.narrow(normalise(m, x)[0]), up))
        x = m.store(x + m.store(m.matmul(m.narrow(gelu_kernel(m, hidden)), down)))
    return normalise(machine, x)[0]


# Shapes are (layers, length, width).
TABLE = [
    (F32, (3, 48, 64), None,
     "undeclared-tf32 tanh-for-erf float16-intermediate n-minus-1-for-n"),
    (F32, (3, 48, 64), "tf32",
     "bfloat16-operands mask-off-by-one tanh-for-erf stale-running-max"),
    (F16, (2, 64, 64), None,
     "bfloat16-intermediate last-key-masked n-minus-1-for-n"),
    (BF16, (4, 40, 64), None,
     "mask-off-by-one missing-scale one-wrong-element"),
]  # fmt: skip


def problems(seed):
    for dtype, shape, precision, faults in TABLE:
        inputs = Inputs(seed, "transformer", dtype, shape, tag=precision)
        layers, length, width = shape
        sizes = [
            (width, 3 * width),
            (width, width),
            (width, 4 * width),
            (4 * width, width),
        ]
        weights = [torch.stack([inputs.weight(*s) for _ in range(layers)]) for s in sizes]
        args = [inputs(length, width), *weights]
        yield problem(inputs, args, transformer, kernel, faults, precision=precision)
