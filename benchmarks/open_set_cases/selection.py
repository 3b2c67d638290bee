"""Kernels with integer outputs: group quantisation and top-k routing."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug

GROUP, TOP = 32, 4


@triton.jit
def quantise_kernel(X, Q, Scale, m, n, GROUP: tl.constexpr, FAULT: tl.constexpr):
    row, group = tl.program_id(0), tl.program_id(1)
    cols = group * GROUP + tl.arange(0, GROUP)
    at = row * n + cols
    x = tl.load(X + at, at < m * n if FAULT == "flat_mask" else cols < n, 0.0)
    scale = (tl.abs(tl.max(x)) if FAULT == "abs_of_max" else tl.max(tl.abs(x))) / 127
    steps = tl.clamp(x / scale, -127.0, 127.0)
    steps = steps + 0.5 if FAULT == "half_then_truncate" else tl.floor(steps + 0.5)
    tl.store(Q + at, steps.to(tl.int8), cols < n)
    slot = group * m + row if FAULT == "scales_by_column" else row * tl.num_programs(1) + group
    tl.store(Scale + slot, scale)


def quantise(fault, x):
    grid = len(x), triton.cdiv(x.shape[1], GROUP)
    q, scale = torch.zeros(x.shape, dtype=torch.int8), torch.zeros(grid)
    quantise_kernel[grid](x, q, scale, *x.shape, GROUP, fault)
    return q, scale


def quantise_reference(x):
    groups = F.pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scale = groups.abs().amax(-1) / 127
    q = (groups / scale[..., None]).round().flatten(1)[:, : x.shape[1]]
    return q.to(torch.int8), scale


QUANTISE = Kernel(
    "quantise",
    lambda: (torch.randn(18, 112),),
    quantise_reference,
    quantise,
    {
        "flat_mask": bug(
            "A row's last group takes its max over the next row too.",
            "padding terms tail column block",
        ),
        "abs_of_max": bug("The scale comes from abs(max) instead of max(abs).", "formula"),
        "half_then_truncate": bug(
            "Adding 0.5 and truncating rounds negative values wrongly.", "tie formula"
        ),
        "scales_by_column": bug("The scales are stored in column-major order.", "layout"),
    },
)


@triton.jit
def route_kernel(
    Logits, Bias, Weights, Ids, n, TOP: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr
):
    """The bias steers the choice of experts, but not their weights."""
    token, experts, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, TOP)
    logits = tl.load(Logits + token * n + experts, experts < n, -float("inf"))
    keys = logits + tl.load(Bias + experts, experts < n, 0.0)
    scores = tl.sigmoid(keys if FAULT == "biased_weights" else logits)
    weights, ids = tl.zeros([TOP], tl.float32), tl.zeros([TOP], tl.int32)
    for rank in range(TOP):
        best = keys == tl.max(keys)
        if FAULT == "last_of_equals":
            chosen = tl.max(tl.where(best, experts, -1))
        else:
            chosen = tl.min(tl.where(best, experts, BLOCK))
        weight = tl.sum(tl.where(experts == chosen, scores, 0.0))
        weights, ids = (
            tl.where(ranks == rank, weight, weights),
            tl.where(ranks == rank, chosen, ids),
        )
        taken = best if FAULT == "equals_removed" else experts == chosen
        keys = tl.where(taken, 0.0 if FAULT == "taken_set_to_zero" else -float("inf"), keys)
    total = tl.sum(scores if FAULT == "sum_of_all" else weights)
    tl.store(Weights + token * TOP + ranks, weights / total)
    tl.store(Ids + token * TOP + ranks, ids)


def route(fault, logits, bias):
    weights = torch.zeros(len(logits), TOP)
    ids = torch.zeros(len(logits), TOP, dtype=torch.int64)
    route_kernel[(len(logits),)](logits, bias, weights, ids, len(bias), TOP, 32, fault)
    return weights, ids


def route_inputs():
    """Multiples of 1/16, so that sums are exact and some are equal."""
    return (16 * torch.randn(41, 24) - 12).round() / 16, (3 * torch.randn(24)).round() / 16


def route_reference(logits, bias):
    ids = (logits + bias).sort(dim=-1, descending=True, stable=True).indices[:, :TOP]
    weights = logits.sigmoid().gather(1, ids)
    return weights / weights.sum(-1, keepdim=True), ids


ROUTE = Kernel(
    "moe_routing",
    route_inputs,
    route_reference,
    route,
    {
        "biased_weights": bug("The selection bias enters the weights.", "formula"),
        "last_of_equals": bug("Ties go to the highest index.", "tie row element"),
        "equals_removed": bug("Choosing an expert removes its equals.", "tie terms row element"),
        "taken_set_to_zero": bug(
            "A chosen key becomes 0, and beats negative keys again.", "padding formula terms row"
        ),
        "sum_of_all": bug("The weights are normalised over all experts.", "formula terms"),
    },
)

KERNELS = [QUANTISE, ROUTE]
