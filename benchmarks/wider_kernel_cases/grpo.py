"""GRPO's clipped objective, fused: the logits' gradient and each token's loss, in float32."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import log

from .parts import held, wide

LOW, HIGH, BETA, TEMPERATURE = 0.8, 1.28, 0.04, 0.9


def token_log_probabilities(logits, tokens):
    return (wide(logits) / TEMPERATURE).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def grpo(logits, tokens, old, frozen, advantages, mask):
    logits = wide(logits).detach().requires_grad_()
    logp = token_log_probabilities(logits, tokens)
    ratio = (logp - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(LOW, HIGH) * advantages)
    kl = (frozen - logp).exp() - (frozen - logp) - 1
    losses = (BETA * kl - gain) * mask
    (grad,) = torch.autograd.grad((losses.sum(-1) / mask.sum(-1)).mean(), logits)
    return grad, losses.detach()


def kernel(m, logits, tokens, old, frozen, advantages, mask):
    z = m.div(logits, TEMPERATURE)
    peak = z.amax(-1, keepdim=True)
    total = held(m, peak + log(m, m.sum(m.exp(z - peak))))
    logp = (z.gather(-1, tokens[..., None]) - total)[..., 0]
    ratio, gap = m.exp(logp - old), frozen - logp
    high = 2 - LOW if m.has("symmetric-clip") else HIGH
    clipped = ratio.clamp(LOW, high)
    is_clipped = torch.where(advantages > 0, ratio > high, ratio < LOW)
    losses = BETA * (gap.expm1() - gap) - torch.where(is_clipped, clipped, ratio) * advantages
    if m.has("gradient-cut-on-both-sides"):
        is_clipped = clipped != ratio
    slope = -ratio * advantages * ~is_clipped
    if not m.has("no-kl-gradient"):
        slope = slope - BETA * gap.expm1()
    counts = mask.sum(-1, keepdim=True).to(z.dtype)
    counts = counts.mean() if m.has("averaged-over-tokens") else counts
    temperature = 1 if m.has("temperature-not-in-gradient") else TEMPERATURE
    slope = m.div(slope * mask, counts * len(mask) * temperature)
    is_token = torch.arange(z.shape[-1]) == tokens[..., None]
    return (is_token.to(z.dtype) - m.exp(z - total)) * slope[..., None], losses * mask


TABLE = [
    (F32, (4, 23, 211), "normal", "no-kl-gradient float16-intermediate symmetric-clip"),
    (F32, (3, 18, 500), "wide", "dropped-tail bfloat16-intermediate"),
    (BF16, (4, 16, 450), "normal", "gradient-cut-on-both-sides bfloat16-accumulator"),
    (F16, (5, 19, 130), "normal", "temperature-not-in-gradient averaged-over-tokens"),
]


def problems(seed):
    for dtype, (batch, length, vocabulary), kind, faults in TABLE:
        inputs = Inputs(seed, "grpo", dtype, (batch, length, vocabulary), kind)
        logits = inputs(batch, length, vocabulary)
        chances = logits.float().softmax(-1).flatten(0, 1)
        tokens = torch.multinomial(chances, 1, generator=inputs.generator).view(batch, length)
        logp = token_log_probabilities(logits, tokens)
        old, frozen = (logp + inputs.normal(batch, length, scale=s, dtype=F32) for s in (0.2, 0.4))
        # Keep ratios off the clip's edges, where the gradient jumps.
        for edge in (LOW, HIGH):
            old = old + 0.06 * (((logp - old).exp() / edge - 1).abs() < 0.025)
        mask = torch.arange(length) < length - inputs.indices(batch, length // 2)[:, None]
        args = [logits, tokens, old, frozen, inputs.normal(batch, 1, dtype=F32), mask]
        yield problem(inputs, args, grpo, kernel, faults, out_dtype=F32)
