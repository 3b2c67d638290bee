"""Group norm followed by SiLU, as in a diffusion model's residual block."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import sigmoid

GROUPS = 8
EPS = 1e-5


def builtin(x, weight, bias):
    return F.silu(F.group_norm(x, GROUPS, weight, bias, EPS))


def written_out(x, weight, bias):
    groups = x.reshape(len(x), GROUPS, -1)
    variance, mean = torch.var_mean(groups, -1, correction=0, keepdim=True)
    normed = ((groups - mean) / (variance + EPS).sqrt()).view_as(x)
    return F.silu(normed * weight[:, None, None] + bias[:, None, None])


def kernel(m, x, weight, bias):
    groups = x.reshape(len(x), GROUPS, -1)
    mean, variance = m.moments(groups)
    if m.has("unbiased-variance"):
        variance = variance * (groups.shape[-1] / (groups.shape[-1] - 1))
    if m.has("last-group-stale-statistics"):
        mean, variance = (torch.cat([s[:, :-1], s[:, -2:-1]], 1) for s in (mean, variance))
    eps = 1e-6 if m.has("wrong-eps") else m.constant(EPS)
    normed = m.spill(m.store(groups - mean) * m.store(m.rsqrt(m.store(variance) + eps)))
    y = m.store(m.store(normed.view_as(x) * weight[:, None, None]) + bias[:, None, None])
    return y * sigmoid(m, y)


TABLE = [
    (builtin, F32, (2, 32, 4, 36), "normal",
     "unbiased-variance float16-intermediate last-group-stale-statistics"),
    (written_out, F64, (2, 16, 3, 27), "tiny",
     "float32-constant wrong-eps float32-accumulator"),
    (builtin, F16, (2, 32, 10, 10), "heavy",
     "bfloat16-intermediate dropped-tail"),
    (builtin, BF16, (1, 32, 32, 32), "positive",
     "bfloat16-accumulator last-column-unwritten"),
]  # fmt: skip


def problems(seed):
    forms = {"builtin": builtin, "written-out": written_out}
    for reference, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "group_norm_silu", dtype, shape, kind)
        args = [inputs(*shape), inputs.gain(shape[1]), inputs.normal(shape[1], scale=0.5)]
        others = {name: f for name, f in forms.items() if f is not reference}
        yield problem(inputs, args, reference, kernel, faults, correct=others)
