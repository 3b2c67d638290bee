"""Verifying draft tokens: the distribution to resample from, and each chance of acceptance."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from wider_kernel_cases.parts import wide

from .parts import softmax

HEADROOM = 2**14  # stored probabilities are scaled, so that float16 does not underflow


def verify(target, draft, tokens, temperature):
    p, q = ((wide(x) / temperature[:, None, None]).softmax(-1) for x in (target[:, :-1], draft))
    residual = (p - q).clamp_min(0)
    ratio = p.gather(-1, tokens[..., None]) / q.gather(-1, tokens[..., None])
    return residual / residual.sum(-1, keepdim=True), ratio[..., 0].clamp_max(1)


def kernel(m, target, draft, tokens, temperature):
    if m.has("bonus-row-not-in-stride"):
        target = target.flatten(0, 1)[: tokens.numel()].view(draft.shape)
    else:
        target = target[:, :-1]
    temperature = temperature[:, None, None]
    target = m.div(target, temperature)
    if not m.has("draft-not-tempered"):
        draft = m.div(draft, temperature)
    (p, p_normaliser), (q, q_normaliser) = softmax(m, target), softmax(m, draft)
    p, q = (m.spill(x * HEADROOM) / HEADROOM for x in (p, q))
    residual = (p - q).clamp_min(1e-7 if m.has("residual-floored") else 0)
    log_p, log_q = (
        x.gather(-1, tokens[..., None]) - normaliser
        for x, normaliser in ((target, p_normaliser), (draft, q_normaliser))
    )
    chance = m.exp(m.store(log_p - log_q)[..., 0])
    if not m.has("chance-not-capped"):
        chance = chance.clamp_max(1)
    return m.div(residual, m.sum(residual)), chance


TABLE = [
    (F32, (6, 4, 401), "normal", "residual-floored bfloat16-intermediate tile-padded-with-zeros"),
    (F32, (8, 3, 200), "heavy", "missed-rescale chance-not-capped"),
    (F16, (5, 5, 333), "normal", "bonus-row-not-in-stride float16-accumulator"),
    (BF16, (6, 3, 515), "normal", "draft-not-tempered dropped-tail bfloat16-accumulator"),
]


def problems(seed):
    for dtype, (batch, drafts, vocabulary), kind, faults in TABLE:
        inputs = Inputs(seed, "speculative", dtype, (batch, drafts, vocabulary), kind)
        target = inputs(batch, drafts + 1, vocabulary).clamp(-5, 5)
        draft = target[:, :-1] + inputs.normal(batch, drafts, vocabulary)
        chances = draft.float().softmax(-1).flatten(0, 1)
        tokens = torch.multinomial(chances, 1, generator=inputs.generator).view(batch, drafts)
        temperature = 0.8 + inputs(batch, kind="positive", scale=0.5, dtype=F32)
        args = [target, draft, tokens, temperature]
        yield problem(inputs, args, verify, kernel, faults, out_dtype=F32)
