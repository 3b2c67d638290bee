"""Linear attention with a decay, in chunks; and the delta rule, step by step."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64
from more_kernel_cases.parts import dot

CHUNK = 16


def recurrent(q, k, v, log_decay):
    dtype = q.dtype
    q, k, v, log_decay = (x.to(torch.promote_types(dtype, F32)) for x in (q, k, v, log_decay))
    state, outputs = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * log_decay[:, t, None, None].exp() + k[:, t, :, None] * v[:, t, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[:, t], state))
    return torch.stack(outputs, 1).to(dtype)


def chunked_kernel(m, q, k, v, log_decay):
    state, outputs = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    chunks = (x.split(CHUNK, 1) for x in (q, k, v, log_decay[..., None]))
    for queries, keys, values, decay in zip(*chunks, strict=True):
        total = decay.cumsum(1)
        scores = m.matmul(queries, keys.mT) * m.exp(total - total.mT)
        scores = m.narrow(scores.tril(-m.has("diagonal-masked")))
        carried = m.exp(total - decay if m.has("decay-one-step-late") else total)
        before = m.store(m.matmul(queries, m.narrow(state)) * carried)
        outputs.append(before + m.store(m.matmul(scores, values)))
        keys = m.narrow(keys * m.exp(total[:, -1:] - total))
        state = m.spill(state * m.exp(total[:, -1:]) + m.matmul(keys.mT, values))
    return torch.cat(outputs, 1)


def delta_rule(q, k, v, rate):
    k, state, outputs = F.normalize(k, dim=-1), q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        surprise = v[:, t, None] - k[:, t, None] @ state
        state = state + k[:, t, :, None] @ (rate[:, t, None, None] * surprise)
        outputs.append(q[:, t, None] @ state)
    return torch.cat(outputs, 1)


def delta_kernel(m, q, k, v, rate):
    squares = dot(m, k, k) + (1e-3 if m.has("eps-in-norm") else 0)
    k = m.store(k * m.rsqrt(squares))
    state, outputs = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        known, step = m.store(dot(m, k[:, t, :, None], state, 1)), rate[:, t, None, None]
        value = v[:, t, None]
        update = step * value - known if m.has("rate-misplaced") else step * m.store(value - known)
        old, state = state, m.spill(state + m.store(k[:, t, :, None] * m.store(update)))
        outputs.append(dot(m, q[:, t, :, None], old if m.has("stale-state") else state, 1))
    return torch.cat(outputs, 1)


CHUNKED = [
    (F32, (2, 64, 16), "decay-one-step-late undeclared-tf32 bfloat16-intermediate"),
    (BF16, (2, 72, 32), "decay-one-step-late diagonal-masked"),
    (F16, (2, 64, 16), "bfloat16-intermediate last-row-unwritten"),
]
DELTA = [
    (F32, (2, 32, 16), "eps-in-norm float16-intermediate stale-state"),
    (F64, (2, 24, 8), "float32-intermediate"),
    (BF16, (2, 32, 16), "rate-misplaced stale-state"),
]


def problems(seed):
    for dtype, shape, faults in CHUNKED:
        inputs = Inputs(seed, "chunked_linear_attention", dtype, shape)
        decay = inputs(*shape[:2], kind="positive", scale=-0.2)
        args = [*(inputs(*shape) for _ in range(3)), decay]
        yield problem(inputs, args, recurrent, chunked_kernel, faults)
    for dtype, shape, faults in DELTA:
        inputs = Inputs(seed, "delta_rule", dtype, shape)
        args = [*(inputs(*shape) for _ in range(3)), inputs(*shape[:2], kind="positive")]
        yield problem(inputs, args, delta_rule, delta_kernel, faults)
