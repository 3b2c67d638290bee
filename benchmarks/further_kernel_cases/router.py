"""The backward of an expert router: top-k gates, the load-balancing loss and the z-loss."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import dot
from wider_kernel_cases.parts import held, wide

from .parts import softmax

BALANCE, Z_LOSS = 0.05, 1e-3


def router_backward(grad, logits, routes):
    logits = logits.detach().requires_grad_()
    scores, experts = wide(logits), logits.shape[-1]
    gates = scores.gather(-1, routes).softmax(-1)
    load = F.one_hot(routes, experts).to(scores.dtype).mean((0, 1))
    balance = experts * (load * scores.softmax(-1)).sum()
    z_loss = scores.logsumexp(-1).square().sum()
    total = (gates * grad).sum() + BALANCE * balance + Z_LOSS * z_loss
    return torch.autograd.grad(total, logits)[0]


def kernel(m, grad, logits, routes):
    experts = logits.shape[-1]
    counted = routes[:, :1] if m.has("load-from-first-choice") else routes
    if m.has("last-block-not-counted"):
        counted = counted[: len(counted) // 32 * 32]
    load = counted.flatten().bincount(minlength=experts).to(logits.dtype) / counted.numel()
    probabilities, normaliser = softmax(m, logits)
    probabilities = held(m, probabilities)
    pull = BALANCE * experts * (load - m.sum(probabilities * load))
    pull = pull + (1 if m.has("z-loss-halved") else 2) * Z_LOSS * m.store(normaliser)
    if m.has("gates-not-renormalised"):
        gates = probabilities.gather(-1, routes)
    else:
        gates = m.spill(softmax(m, logits.gather(-1, routes))[0])
    routed = gates * m.store(grad - dot(m, gates, grad))
    if m.has("scatter-overwrites"):
        return (probabilities * pull).scatter(-1, routes, routed)
    return (probabilities * pull).scatter_add(-1, routes, routed)


TABLE = [
    (F32, (130, 60, 4), "normal", "z-loss-halved tile-padded-with-zeros float16-intermediate"),
    (F32, (301, 8, 2), "normal", "scatter-overwrites last-block-not-counted"),
    (F16, (150, 32, 4), "gain", "load-from-first-choice bfloat16-intermediate"),
    (BF16, (57, 160, 6), "normal", "gates-not-renormalised z-loss-halved"),
]


def problems(seed):
    for dtype, (tokens, experts, top), kind, faults in TABLE:
        inputs = Inputs(seed, "router_backward", dtype, (tokens, experts, top), kind)
        logits = inputs(tokens, experts) + inputs(experts, scale=0.5)
        args = [inputs.normal(tokens, top), logits, logits.topk(top).indices]
        yield problem(inputs, args, router_backward, kernel, faults)
