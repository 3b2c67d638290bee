"""The CTC loss of each utterance and its gradient, by the forward and backward recursions."""

import math

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F16, F32, F64
from more_kernel_cases.parts import log

from .parts import held, shifted, wide

NEVER = -1e30


def ctc(logits, targets, frames, lengths):
    x = wide(logits).detach().requires_grad_()
    losses = F.ctc_loss(x.log_softmax(-1), targets, frames, lengths, reduction="none")
    (grad,) = torch.autograd.grad(losses.sum(), x)
    return grad.to(logits.dtype), losses.detach().to(logits.dtype)


def log_sum(m, terms):
    peak = terms.amax(-1, keepdim=True)
    return (peak + log(m, m.sum(m.exp(terms - peak))))[..., 0]


def advance(m, state, can_skip, way):
    skip = shifted(state, 2 * way, NEVER).masked_fill(~can_skip, NEVER)
    options = torch.stack([state, shifted(state, way, NEVER), skip], -1)
    if m.order in ("pairwise", "split"):
        return torch.logaddexp(torch.logaddexp(state, options[..., 1]), skip)
    return log_sum(m, options)


def kernel(m, logits, targets, frames, lengths):
    logp = logits - logits.amax(-1, keepdim=True)
    logp = held(m, logp - log(m, m.sum(m.exp(logp))))
    labels = F.pad(torch.stack([torch.zeros_like(targets), targets], -1).flatten(1), (0, 1))
    offset = math.log(m.prescale)  # a factor on every frame, which leaves the posteriors alone
    emitted = logp.gather(-1, labels.expand(len(logp), -1, -1)) + offset
    can_skip = (labels != 0) & ((labels != shifted(labels, 2)) | m.has("repeats-merged"))
    states, last = torch.arange(labels.shape[1]), 2 * lengths[:, None]
    is_final = (states == last) | ((states == last - 1) & (not m.has("must-end-on-blank")))
    ending = torch.zeros_like(emitted[0]).masked_fill(~is_final, NEVER)
    if m.has("one-frame-of-padding"):
        frames = (frames + 1).clamp_max(len(logp))

    alphas = [emitted[0].masked_fill(states > (0 if m.has("must-start-on-blank") else 1), NEVER)]
    for step in emitted[1:]:
        alphas.append(advance(m, alphas[-1], can_skip, 1) + step)
    betas = [ending]
    for t in range(len(logp) - 1, 0, -1):
        beta = advance(m, betas[0] + emitted[t], shifted(can_skip, -2, False), -1)
        betas.insert(0, torch.where((frames <= t)[:, None], ending, beta))
    alphas = torch.stack(alphas)
    total = log_sum(m, alphas[frames - 1, torch.arange(len(frames))] + ending)

    is_spoken = (torch.arange(len(logp))[:, None] < frames)[..., None]
    if m.fused and not m.streaming:
        visits = alphas + torch.stack(betas) - total[:, None]
    else:  # Graves's convention, in which both recursions hold the frame's own emission
        visits = alphas + (torch.stack(betas) + emitted) - total[:, None] - emitted
    visits = m.exp(visits.masked_fill(~is_spoken, NEVER))
    mass = 1 if m.fused and not m.streaming else m.sum(visits)  # log-softmax's own backward
    grad = m.exp(logp) * mass - torch.zeros_like(logp).scatter_add(
        -1, labels.expand_as(visits), visits
    )
    padding = m.exp(logp) if m.has("padding-gets-gradient") else 0
    return torch.where(is_spoken, grad, padding), frames.to(total.dtype) * offset - total


TABLE = [
    (F32, (50, 16, 29), "normal", "repeats-merged float16-intermediate must-start-on-blank"),
    (F32, (37, 20, 12), "gain", "must-end-on-blank one-frame-of-padding"),
    (
        F16,
        (40, 18, 33),
        "normal",
        "padding-gets-gradient bfloat16-intermediate must-start-on-blank",
    ),
    (F64, (30, 16, 10), "normal", "float32-intermediate repeats-merged"),
]


def problems(seed):
    for dtype, (steps, batch, classes), kind, faults in TABLE:
        inputs = Inputs(seed, "ctc", dtype, (steps, batch, classes), kind)
        longest = steps // 4
        args = [
            inputs(steps, batch, classes),
            1 + inputs.indices(batch * longest, classes - 1).view(batch, longest),
            steps - inputs.indices(batch, steps // 3),
            longest - inputs.indices(batch, longest // 2),
        ]
        yield problem(inputs, args, ctc, kernel, faults)
