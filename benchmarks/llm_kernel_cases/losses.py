"""A distillation loss for each token, and the focal loss."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64
from more_kernel_cases.parts import dot, log, sigmoid

TEMPERATURE, ALPHA = 2.0, 0.25


def distillation(student, teacher):
    student, teacher = (F.log_softmax(x / TEMPERATURE, -1) for x in (student, teacher))
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)


def log_softmax(m, x):
    x = m.store(x - x.amax(-1, keepdim=True))
    return m.spill(x - log(m, m.sum(m.exp(x))))


def distillation_kernel(m, student, teacher):
    student, teacher = (log_softmax(m, x / TEMPERATURE) for x in (student, teacher))
    if m.has("reversed"):
        student, teacher = teacher, student
    if m.has("probabilities-clamped"):
        student = student.clamp_min(-11.5)
    return dot(m, m.store(m.exp(teacher)), m.store(teacher - student))[..., 0]


def focal(logits, target):
    p = logits.sigmoid()
    hit = p * target + (1 - p) * (1 - target)
    entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return (ALPHA * target + (1 - ALPHA) * (1 - target)) * entropy * (1 - hit) ** 2


def focal_kernel(m, logits, target):
    signed = logits * (1 - 2 * target)
    miss = m.spill(sigmoid(m, signed))
    entropy = m.store(signed.clamp_min(0) + m.exp(-signed.abs()).log1p())
    if m.has("eps-in-log"):
        entropy = -(1 - miss + 1e-4).log()
    weight = torch.where((target == 1) != m.has("alpha-swapped"), ALPHA, 1 - ALPHA)
    return m.store(weight * entropy) * m.store(miss * miss)


DISTILLATION = [
    (F32, (48, 1000), "wide", "probabilities-clamped dropped-tail float16-intermediate"),
    (F64, (16, 300), "normal", "float32-accumulator float32-constant reversed"),
    (BF16, (32, 4000), "wide", "reversed bfloat16-accumulator"),
    (F16, (64, 500), "wide", "dropped-tail bfloat16-intermediate"),
]
FOCAL = [
    (F32, (64, 80), "normal", "eps-in-log float16-intermediate alpha-swapped"),
    (F16, (64, 80), "normal", "bfloat16-intermediate one-wrong-element"),
    (BF16, (64, 80), "wide", "alpha-swapped last-row-unwritten"),
]


def problems(seed):
    for dtype, shape, kind, faults in DISTILLATION:
        inputs = Inputs(seed, "distillation", dtype, shape, kind)
        args = [inputs(*shape), inputs(*shape)]
        yield problem(inputs, args, distillation, distillation_kernel, faults)
    for dtype, shape, kind, faults in FOCAL:
        inputs = Inputs(seed, "focal", dtype, shape, kind)
        args = [inputs(*shape), (inputs.normal(*shape) > 1).to(dtype)]
        yield problem(inputs, args, focal, focal_kernel, faults)
