"""Generalised advantage estimation: step by step, or in tiles scanned by doubling."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import held, shifted, wide

GAMMA, LAMBDA = 0.99, 0.95


def gae(rewards, values, dones):
    """Advantages and returns. `values` has one more step, to bootstrap from."""
    r, v = wide(rewards), wide(values)
    advantages, last = torch.zeros_like(r), 0
    for t in reversed(range(r.shape[1])):
        alive = 1 - dones[:, t].to(r.dtype)
        delta = r[:, t] + GAMMA * v[:, t + 1] * alive - v[:, t]
        advantages[:, t] = last = delta + GAMMA * LAMBDA * alive * last
    return advantages.to(rewards.dtype), (advantages + v[:, :-1]).to(rewards.dtype)


def reverse_scan(m, decay, delta):
    tile = {"serial": 1, "shuffled": 4, "split": 8, "library": 16, "pairwise": 32}[m.order]
    if m.narrowed("accumulator"):
        tile = 1
    elif m.has("carry-dropped"):
        tile = 32
    carry, done = 0.0, []
    for a, b in reversed(list(zip(decay.split(tile, -1), delta.split(tile, -1), strict=True))):
        for step in (1, 2, 4, 8, 16):
            a, b = a * shifted(a, -step, 1.0), b + a * shifted(b, -step)
        done.insert(0, held(m, b + a * carry, "accumulator"))
        carry = 0.0 if m.has("carry-dropped") else done[0][:, :1]
    return torch.cat(done, -1)


def kernel(m, rewards, values, dones):
    alive = (~dones).to(rewards.dtype)
    if m.has("done-of-next-step"):
        alive = shifted(alive, -1, 1.0)
    now, following = values[:, :-1], values[:, 1:]
    if m.has("last-value-repeated"):
        following = torch.cat([following[:, :-1], now[:, -1:]], -1)
    gamma = m.constant(GAMMA)
    discounted = m.store(following * alive * (1 if m.has("value-not-discounted") else gamma))
    if m.fast:
        delta = m.spill(rewards + m.store(discounted - now))
    else:
        delta = m.spill(m.store(rewards + discounted) - now)
    trace = torch.ones_like(alive) if m.has("trace-crosses-episodes") else alive
    advantages = m.store(reverse_scan(m, trace * (gamma * LAMBDA), delta))
    return advantages, advantages + now


TABLE = [
    (F32, (96, 61), "normal", "last-value-repeated float16-intermediate carry-dropped"),
    (F16, (64, 50), "heavy", "bfloat16-accumulator trace-crosses-episodes"),
    (BF16, (100, 64), "positive", "value-not-discounted done-of-next-step carry-dropped"),
    (F64, (40, 45), "rows", "float32-constant float32-accumulator"),
]


def problems(seed):
    for dtype, (batch, steps), kind, faults in TABLE:
        inputs = Inputs(seed, "gae", dtype, (batch, steps), kind)
        dones = inputs(batch, steps, kind="positive") < 0.02
        args = [inputs(batch, steps), inputs.normal(batch, steps + 1), dones]
        yield problem(inputs, args, gae, kernel, faults)
