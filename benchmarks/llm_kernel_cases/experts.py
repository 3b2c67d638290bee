"""A mixture of experts with given routes, and a product with packed 4-bit weights."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import sigmoid

EXPERTS, CAPACITY, GROUP = 4, 16, 32


def mixture(x, up, down, logits, routes):
    shares = logits.gather(1, routes).softmax(-1)
    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, slots = torch.where(routes == expert)
        gate, linear = (x[tokens] @ up[expert]).chunk(2, -1)
        y = (F.silu(gate) * linear) @ down[expert]
        out.index_add_(0, tokens, y * shares[tokens, slots, None])
    return out


def mixture_kernel(m, x, up, down, logits, routes):
    weights = m.exp(logits - logits.amax(-1, keepdim=True))
    chosen = weights.gather(1, routes)
    shares = m.store(
        m.div(chosen, (weights if m.has("not-renormalised") else chosen).sum(-1, True))
    )
    parts = torch.zeros(*routes.shape, x.shape[-1], dtype=x.dtype)
    for expert in range(EXPERTS):
        tokens, slots = torch.where(routes == expert)
        if m.has("tokens-over-capacity-dropped"):
            tokens, slots = tokens[:CAPACITY], slots[:CAPACITY]
        gate, linear = m.spill(m.matmul(x[tokens], up[expert])).chunk(2, -1)
        hidden = m.narrow(m.store(gate * sigmoid(m, gate)) * linear)
        parts[tokens, slots] = m.store(m.matmul(hidden, down[expert]))
    return m.store(parts * shares[..., None]).sum(1)


def unpacked(packed, is_swapped=False):
    halves = [packed & 15, packed >> 4]
    return torch.stack(halves[::-1] if is_swapped else halves, 1).flatten(0, 1)


def int4_matmul(x, packed, zeros, scales):
    levels = unpacked(packed).int() - zeros.repeat_interleave(GROUP, 0)
    return x @ (levels.to(x.dtype) * scales.repeat_interleave(GROUP, 0))


def int4_kernel(m, x, packed, zeros, scales):
    groups = torch.arange(x.shape[-1]) // GROUP
    if m.has("last-group-stale"):
        groups = groups.clamp_max(groups[-1] - 1)
    codes = unpacked(packed, m.has("nibbles-swapped")).int()
    levels = codes - zeros[groups] - int(m.has("zero-point-off-by-one"))
    return m.matmul(x, m.narrow(levels * scales[groups]))


MIXTURE = [
    (F32, (32, 64, 48), "normal", "undeclared-tf32 not-renormalised bfloat16-intermediate"),
    (BF16, (32, 128, 64), "normal", "tokens-over-capacity-dropped not-renormalised"),
    (F16, (30, 200, 40), "normal", "dropped-tail bfloat16-intermediate"),
]
INT4 = [
    (F16, (8, 1024, 64), "normal", "last-group-stale float16-accumulator zero-point-off-by-one"),
    (BF16, (1, 2048, 128), "heavy", "nibbles-swapped bfloat16-accumulator last-group-stale"),
    (F32, (16, 256, 48), "positive", "undeclared-tf32 zero-point-off-by-one"),
]


def problems(seed):
    for dtype, (tokens, width, hidden), kind, faults in MIXTURE:
        inputs = Inputs(seed, "mixture", dtype, (tokens, width, hidden), kind)
        up = inputs.normal(EXPERTS, width, 2 * hidden, scale=width**-0.5)
        down = inputs.normal(EXPERTS, hidden, width, scale=hidden**-0.5)
        logits = inputs.normal(tokens, EXPERTS)
        args = [inputs(tokens, width), up, down, logits, logits.topk(2).indices]
        yield problem(inputs, args, mixture, mixture_kernel, faults)
    for dtype, (rows, depth, columns), kind, faults in INT4:
        inputs = Inputs(seed, "int4_matmul", dtype, (rows, depth, columns), kind)
        packed = inputs.indices(depth // 2 * columns, 256).byte().view(-1, columns)
        zeros = inputs.indices(depth // GROUP * columns, 4).int().view(-1, columns) + 6
        args = [inputs(rows, depth), packed, zeros, inputs.gain(*zeros.shape, scale=0.01)]
        yield problem(inputs, args, int4_matmul, int4_kernel, faults)
