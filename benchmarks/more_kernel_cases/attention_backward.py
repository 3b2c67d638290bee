"""The gradients of causal attention, from stored weights or from the row statistics."""

import math

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import dot, log


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def attend(q, k, v):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(future(q.shape[-2]), -math.inf).softmax(-1) @ v


written_out = gradients(attend, (0, 1, 2))
builtin = gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), (0, 1, 2))


def kernel(m, grad, q, k, v):
    scale = m.constant(q.shape[-1] ** -0.5)
    scores = m.store(m.store(m.matmul(q, k.mT)) * scale)
    scores = scores.masked_fill(future(q.shape[-2]), -math.inf)
    peak = scores.amax(-1, keepdim=True)
    powers = m.exp(scores - peak)
    grad_weights = m.store(m.matmul(grad, v.mT))
    if m.streaming:  # FlashAttention keeps only the output and each row's log-sum-exp
        weights = m.spill(m.exp(scores - (peak + log(m, m.sum(powers)))))
        along = m.sum(grad * m.narrow(m.matmul(m.narrow(weights), v)))
    else:
        weights = m.spill(m.div(powers, m.sum(powers)))
        along = dot(m, grad_weights, weights)
    if m.has("missing-term"):
        along = 0.0
    grad_scores = m.narrow(weights * m.store(grad_weights - along))
    grad_q = m.store(m.matmul(grad_scores, k)) * scale
    if m.has("last-query-block-skipped"):
        grad_scores[..., -16:, :] = 0
    grad_k = m.store(m.matmul(grad_scores.mT, q)) * (1 if m.has("keys-miss-scale") else scale)
    return grad_q, grad_k, m.matmul(m.narrow(weights).mT, grad)


# Shapes are (batch, heads, length, head size).
TABLE = [
    (builtin, F32, (1, 2, 64, 32), "undeclared-tf32 missing-term last-query-block-skipped"),
    (written_out, F64, (1, 2, 48, 24), "float32-constant float32-intermediate keys-miss-scale"),
    (builtin, F16, (1, 2, 64, 32), "bfloat16-intermediate last-query-block-skipped"),
    (written_out, BF16, (1, 2, 80, 32), "missing-term keys-miss-scale"),
]


def problems(seed):
    forms = {"builtin": builtin, "written-out": written_out}
    for reference, dtype, shape, faults in TABLE:
        inputs = Inputs(seed, "attention_backward", dtype, shape)
        args = [inputs(*shape) for _ in range(4)]
        others = {name: f for name, f in forms.items() if f is not reference}
        yield problem(
            inputs, args, reference, kernel, faults, correct=others, pinned=["streaming-fast"]
        )
