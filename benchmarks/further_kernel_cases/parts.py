"""Pieces that several families of this folder share."""

import torch
import torch.nn.functional as F
from more_kernel_cases.parts import log

TILE = 64


def peak_and_total(m, x):
    """Each row's maximum and its sum of exponentials: in two passes, or online by tiles."""
    if m.has("tile-padded-with-zeros"):
        x = F.pad(x, (0, -x.shape[-1] % TILE))
    if not (m.streaming or m.has("missed-rescale")) or m.narrowed("accumulator"):
        peak = x.amax(-1, keepdim=True)
        return peak, m.sum(m.exp(x - peak))
    peak, total = x[..., :1], 0.0
    for tile in x.split(TILE, -1):
        higher = peak.maximum(tile.amax(-1, keepdim=True))
        if not m.has("missed-rescale"):
            total = total * m.exp(peak - higher)
        peak, total = higher, total + m.sum(m.exp(tile - higher))
    return peak, total


def softmax(m, x):
    """The probabilities, kept wide, and the log-sum-exp."""
    peak, total = peak_and_total(m, x)
    return m.div(m.exp(x - peak), total), peak + log(m, total)


def logistic(m, x):
    """A sigmoid that stays in registers."""
    return m.div(1.0, 1 + m.exp(-x))


def softplus(m, x):
    return x.clamp_min(0) + m.exp(-x.abs()).log1p()


def sqrt(m, x):
    return torch.where(x > 0, m.approximate(x.sqrt()), 0.0) if m.fast else x.sqrt()
