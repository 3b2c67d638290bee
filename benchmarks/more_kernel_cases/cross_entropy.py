"""Cross entropy with label smoothing and ignored rows: the losses, and the mean's gradient."""

import numpy as np
import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, gradients, problem, with_numpy
from kernel_cases.machine import BF16, F16, F32, F64, HALVES
from scipy import special

from .parts import log

SMOOTHING = 0.1
IGNORED = -100


def losses(logits, target):
    return F.cross_entropy(logits, target, reduction="none", label_smoothing=SMOOTHING)


def mean_loss(logits, target):
    return F.cross_entropy(logits, target, label_smoothing=SMOOTHING)


@with_numpy
def scipy_losses(logits, target):
    logs = special.log_softmax(logits, -1)
    picked = logs[np.arange(len(target)), target.clip(0)]
    return -((1 - SMOOTHING) * picked + SMOOTHING * logs.mean(-1)) * (target != IGNORED)


def log_probabilities(m, logits):
    shifted = m.store(logits - logits.amax(-1, keepdim=True))
    total = m.store(m.sum(m.store(m.exp(shifted))))
    return m.spill(shifted - m.store(log(m, total)))


def smoothed_targets(m, logits, target):
    classes, smoothing = logits.shape[-1], m.constant(SMOOTHING)
    hot = F.one_hot(target.clamp_min(0), classes).to(logits.dtype)
    if m.has("smoothing-skips-target"):
        return hot * (1 - smoothing) + (1 - hot) * (smoothing / (classes - 1))
    return hot * (1 - smoothing) + smoothing / classes


def counted(m, target):
    return (target != IGNORED) | m.has("ignored-rows-counted")


def forward_kernel(m, logits, target):
    terms = m.store(smoothed_targets(m, logits, target) * log_probabilities(m, logits))
    return -m.sum(terms)[:, 0] * counted(m, target)


def backward_kernel(m, grad, logits, target):
    rows = counted(m, target)
    count = len(target) if m.has("mean-over-all-rows") else rows.sum().item()
    chances = m.store(m.exp(log_probabilities(m, logits)))
    targets = smoothed_targets(m, logits, target)
    if m.order != "pairwise":  # the general log-softmax gradient, unaware that this sum is 1
        chances = m.store(chances * m.sum(targets))
    difference = m.store(chances - m.store(targets))
    return difference * m.store(m.div(grad, count)) * rows[:, None]


TABLE = [
    ("cross_entropy", F32, (64, 1000), "wide",
     "smoothing-skips-target ignored-rows-counted float16-intermediate dropped-tail"),
    ("cross_entropy", F64, (64, 100), "normal",
     "float32-constant float32-accumulator smoothing-skips-target"),
    ("cross_entropy", BF16, (48, 2000), "normal",
     "bfloat16-accumulator ignored-rows-counted"),
    ("cross_entropy_backward", F32, (48, 300), "wide",
     "smoothing-skips-target mean-over-all-rows bfloat16-intermediate"),
    ("cross_entropy_backward", F16, (48, 200), "normal",
     "mean-over-all-rows ignored-rows-counted bfloat16-intermediate"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        target = inputs.indices(*shape)
        target[5::11] = IGNORED
        args = [inputs(*shape), target]
        if op == "cross_entropy":
            correct = {} if dtype in HALVES else {"scipy": scipy_losses}
            yield problem(inputs, args, losses, forward_kernel, faults, correct=correct)
        else:
            args.insert(0, torch.tensor(128.0, dtype=dtype))  # a loss scale
            yield problem(inputs, args, gradients(mean_loss, (0,)), backward_kernel, faults)
