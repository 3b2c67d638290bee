"""Principal neighbourhood aggregation: mean, maximum and deviation, scaled by the degree."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import log
from wider_kernel_cases.parts import wide

from .parts import sqrt

EPS, MEAN_LOG_DEGREE = 1e-5, 1.7


def aggregate(x, source, target):
    messages, zeros = wide(x)[source], torch.zeros_like(wide(x))
    degree = zeros[:, 0].index_add(0, target, torch.ones_like(messages[:, 0]))[:, None]
    mean = zeros.index_add(0, target, messages) / degree.clamp_min(1)
    variance = zeros.index_add(0, target, (messages - mean[target]) ** 2) / degree.clamp_min(1)
    index = target[:, None].expand_as(messages)
    peak = zeros.scatter_reduce(0, index, messages, "amax", include_self=False)
    scale = (degree + 1).log() / MEAN_LOG_DEGREE
    return tuple((scale * y).to(x.dtype) for y in (mean, peak, (variance + EPS).sqrt()))


def kernel(m, x, source, target):
    degree = target.bincount(minlength=len(x))
    slots = torch.arange(32 if m.has("hubs-cut-at-a-warp") else int(degree.max()))
    edges = (degree.cumsum(0) - degree)[:, None] + slots
    present = (slots < degree[:, None])[..., None]
    messages = x[source[edges.clamp_max(len(source) - 1)]] * present
    degree = degree[:, None].to(x.dtype)
    count = degree.clamp_min(1)
    mean = m.div(m.sum(messages, 1)[:, 0], count)
    centred = m.spill(messages - mean[:, None])
    lanes = (slots < (degree / 4).ceil() * 4)[..., None]
    centred = centred * (lanes if m.has("padding-in-variance") else present)
    divisor = (degree - 1).clamp_min(1) if m.has("unbiased-variance") else count
    variance = m.div(m.sum(centred.square(), 1)[:, 0], divisor)
    deviation = sqrt(m, variance) + EPS if m.has("eps-outside-root") else sqrt(m, variance + EPS)
    peak = messages.masked_fill(~present, -torch.inf).amax(1).masked_fill(degree == 0, 0)
    if m.has("maximum-starts-at-zero"):
        peak = peak.clamp_min(0)
    scale = m.div(log(m, (count if m.has("isolated-as-one") else degree) + 1), MEAN_LOG_DEGREE)
    return tuple(scale * m.store(y) for y in (mean, peak, deviation))


TABLE = [
    (F32, (90, 33, 600), "normal", "eps-outside-root float16-intermediate hubs-cut-at-a-warp"),
    (F32, (120, 20, 400), "offset", "isolated-as-one unbiased-variance"),
    (F16, (70, 40, 900), "positive", "padding-in-variance bfloat16-accumulator"),
    (BF16, (101, 24, 700), "heavy", "maximum-starts-at-zero unbiased-variance"),
]


def problems(seed):
    for dtype, (nodes, width, edges), kind, faults in TABLE:
        inputs = Inputs(seed, "neighbourhood", dtype, (nodes, width, edges), kind)
        source, target = inputs.indices(edges, nodes), inputs.indices(edges, nodes, 2).sort().values
        yield problem(inputs, [inputs(nodes, width), source, target], aggregate, kernel, faults)
