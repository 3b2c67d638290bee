"""Mamba's selective scan: step by step, or as an associative scan."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import doubling_scan

STATES = 8


def selective_scan(x, delta, a, b, c, skip):
    """x and delta are (channels, length), a is (channels, states), b and c (states, length)."""
    dtype, wide = x.dtype, torch.promote_types(x.dtype, F32)
    x, delta, a, b, c, skip = (t.to(wide) for t in (x, delta, a, b, c, skip))
    delta = F.softplus(delta)
    decay = torch.exp(torch.einsum("dl,dn->dnl", delta, a))
    drive = torch.einsum("dl,nl->dnl", delta * x, b)
    state, ys = torch.zeros_like(a), []
    for t in range(x.shape[-1]):
        state = decay[..., t] * state + drive[..., t]
        ys.append(state @ c[:, t])
    return (torch.stack(ys, -1) + x * skip[:, None]).to(dtype)


def compose(earlier, later):
    return torch.stack([later[0] * earlier[0], later[0] * earlier[1] + later[1]])


def all_states(m, decay, drive):
    if m.order in ("pairwise", "split") or m.streaming:
        return doubling_scan(compose, torch.stack([decay, drive]))[1]
    states = [drive[..., 0]]
    for t in range(1, drive.shape[-1]):
        states.append(decay[..., t] * states[-1] + drive[..., t])
    return torch.stack(states, -1)


def kernel(m, x, delta, a, b, c, skip):
    delta = m.store(m.exp(delta).log1p())
    exponent = delta[:, None] * a[..., None]
    decay = 1 / (1 - exponent) if m.has("implicit-euler-decay") else m.exp(exponent)
    if m.has("state-lost-between-chunks"):
        decay[..., 32] = 0
    states = m.spill(all_states(m, decay, m.store(m.store(delta * x)[:, None] * b)))
    y = m.store(m.sum(states * c, 1)[:, 0])
    if m.has("last-channel-misses-skip"):
        skip = F.pad(skip[:-1], (0, 1))
    return y + m.store(x * skip[:, None])


# Shapes are (channels, length).
TABLE = [
    (F32, (24, 64), "state-lost-between-chunks implicit-euler-decay float16-intermediate"),
    (F64, (16, 48), "float32-intermediate last-channel-misses-skip"),
    (F16, (24, 48), "implicit-euler-decay bfloat16-intermediate"),
    (BF16, (24, 48), "state-lost-between-chunks last-channel-misses-skip"),
]


def problems(seed):
    for dtype, shape, faults in TABLE:
        inputs = Inputs(seed, "selective_scan", dtype, shape)
        channels, length = shape
        a = -inputs(channels, STATES).exp()
        b, c = inputs(STATES, length), inputs(STATES, length)
        args = [inputs(*shape), inputs(*shape) - 2, a, b, c, inputs.gain(channels)]
        yield problem(inputs, args, selective_scan, kernel, faults)
