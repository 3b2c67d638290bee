"""Direct preference optimisation, fused: the logits' gradient and each pair's loss."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from wider_kernel_cases.parts import held, wide

from .parts import logistic, softmax, softplus

BETA, SMOOTHING, IGNORED = 0.1, 0.05, -100


def dpo(logits, labels, frozen):
    logits = logits.detach().requires_grad_()
    tokens = F.cross_entropy(wide(logits).mT, labels, reduction="none", ignore_index=IGNORED)
    chosen, rejected = (-tokens.sum(-1) - frozen).chunk(2)
    margin = BETA * (chosen - rejected)
    losses = -(1 - SMOOTHING) * F.logsigmoid(margin) - SMOOTHING * F.logsigmoid(-margin)
    return torch.autograd.grad(losses.sum(), logits)[0], losses.detach().to(logits.dtype)


def kernel(m, logits, labels, frozen):
    counted = labels > 0 if m.has("token-zero-ignored") else labels != IGNORED
    labels = labels.clamp_min(0)[..., None]
    probabilities, normaliser = softmax(m, logits)
    tokens = m.spill(logits.gather(-1, labels) - normaliser)[..., 0]
    chosen, rejected = (m.sum(tokens * counted)[:, 0] - frozen).chunk(2)
    margin = m.store(BETA * (chosen - rejected))
    losses = softplus(m, -margin) + SMOOTHING * margin
    slope = logistic(m, -margin) - (0.0 if m.has("gradient-not-smoothed") else SMOOTHING)
    rows = BETA * torch.cat([slope, -slope])[:, None]
    if not m.has("prompt-gets-gradient"):
        rows = rows * counted
    hits = labels == torch.arange(logits.shape[-1])
    return rows[..., None] * (held(m, probabilities) - hits.to(logits.dtype)), losses


TABLE = [
    (F32, (8, 11, 101), "normal", "tile-padded-with-zeros float16-intermediate token-zero-ignored"),
    (F32, (4, 9, 257), "wide", "missed-rescale gradient-not-smoothed"),
    (F16, (6, 10, 150), "normal", "prompt-gets-gradient bfloat16-intermediate"),
    (BF16, (4, 7, 333), "normal", "gradient-not-smoothed bfloat16-accumulator missed-rescale"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "dpo", dtype, shape, kind)
        batch, length, vocabulary = shape
        logits = inputs(*shape)
        labels = inputs.indices(batch * length, vocabulary, 3).view(batch, length)
        labels[torch.arange(length) <= inputs.indices(batch, 4)[:, None]] = IGNORED
        frozen = -F.cross_entropy(logits.float().mT, labels, reduction="none").sum(-1)
        frozen = frozen + inputs.normal(batch, scale=3, dtype=F32)
        yield problem(inputs, [logits, labels, frozen], dpo, kernel, faults)
