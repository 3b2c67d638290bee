"""Graph attention: a softmax over each node's incoming edges, online along its row of the CSR."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

from .parts import held, wide

SLOPE, TILE = 0.2, 16


def graph_attention(features, from_score, to_score, sources, targets):
    """Edges are sorted by target. A node with none gets zeros."""
    scores = F.leaky_relu(wide(from_score)[sources] + wide(to_score)[targets], SLOPE)
    zeros = torch.zeros_like(wide(to_score))
    index = targets[:, None].expand_as(scores)
    peak = zeros.scatter_reduce(0, index, scores, "amax", include_self=False)
    weights = (scores - peak[targets]).exp()
    weights = weights / zeros.index_add(0, targets, weights)[targets]
    messages = weights[..., None] * wide(features)[sources]
    return torch.zeros_like(wide(features)).index_add(0, targets, messages).to(features.dtype)


def kernel(m, features, from_score, to_score, sources, targets):
    pointers = torch.searchsorted(targets, torch.arange(len(features) + 1))
    degrees = pointers.diff() + int(m.has("row-end-inclusive"))
    if m.has("degree-capped"):
        degrees = degrees.clamp_max(128)
    peak = torch.full_like(to_score, -1e30)[..., None]
    total, out = torch.zeros_like(peak), torch.zeros_like(features)
    for lanes in torch.arange(int(degrees.max())).split(TILE):
        rows = (degrees > lanes[0]).nonzero()[:, 0]
        near = sources[(pointers[rows, None] + lanes).clamp_max(len(sources) - 1)]
        is_idle = (lanes >= degrees[rows, None])[:, None]
        scores = m.store(from_score[near].mT + to_score[rows, :, None])
        scores = m.spill(F.leaky_relu(scores, 0.01 if m.has("default-slope") else SLOPE))
        scores = scores.masked_fill(is_idle, 0 if m.has("idle-lanes-score-zero") else -torch.inf)
        new_peak = torch.maximum(peak[rows], scores.amax(-1, keepdim=True))
        rescale, weights = m.exp(peak[rows] - new_peak), m.store(m.exp(scores - new_peak))
        messages = (weights * ~is_idle)[..., None] * features[near].transpose(1, 2)
        kept = out[rows] * (1 if m.has("output-not-rescaled") else rescale)
        out[rows] = held(m, kept + m.sum(messages, -2)[:, :, 0], "accumulator")
        total[rows], peak[rows] = total[rows] * rescale + m.sum(weights), new_peak
    return m.div(out, total.masked_fill(total == 0, 1))


TABLE = [  # nodes, heads, width and edges
    (F32, (150, 4, 16, 1200), "normal", "degree-capped float16-intermediate default-slope"),
    (F32, (211, 2, 9, 600), "offset", "row-end-inclusive bfloat16-accumulator"),
    (F16, (120, 3, 24, 1500), "heavy", "output-not-rescaled bfloat16-intermediate"),
    (BF16, (170, 2, 20, 1400), "positive", "idle-lanes-score-zero degree-capped"),
]


def problems(seed):
    for dtype, (nodes, heads, width, edges), kind, faults in TABLE:
        inputs = Inputs(seed, "graph_attention", dtype, (nodes, heads, width, edges), kind)
        args = [
            inputs(nodes, heads, width),
            inputs.normal(nodes, heads),
            inputs.normal(nodes, heads),
            inputs.indices(edges, nodes),
            inputs.indices(edges, nodes, skew=3).sort().values,
        ]
        yield problem(inputs, args, graph_attention, kernel, faults)
