"""Matrix products with int8 weights, and with both operands quantised to float8.

The float8 scales are powers of two, so every correct kernel picks the same codes.
"""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

GROUP = 32
E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0
X_SCALE, WEIGHT_SCALE = 2.0**6, 2.0**10


def int8_matmul(x, codes, scales):
    return x @ (codes.to(x.dtype) * scales.repeat_interleave(GROUP, 0))


def int8_kernel(m, x, codes, scales):
    if m.has("last-group-stale-scale"):
        scales = torch.cat([scales[:-1], scales[-2:-1]])
    if m.has("lowest-code-clipped"):
        codes = codes.clamp_min(-127)
    codes = codes.to(x.dtype)
    if m.streaming and not m.narrowed("accumulator"):  # scale each group's partial product
        groups = x.unflatten(-1, (-1, GROUP)).transpose(0, 1)
        parts = m.matmul(groups, codes.unflatten(0, (-1, GROUP)))
        return m.sum(parts * scales[:, None], 0)[0]
    return m.matmul(x, m.narrow(codes * scales.repeat_interleave(GROUP, 0)))


def quantise(x, scale):
    return (x * scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).to(x.dtype)


def float8_matmul(x, weight):
    return (quantise(x, X_SCALE) / X_SCALE) @ (quantise(weight, WEIGHT_SCALE) / WEIGHT_SCALE)


def float8_codes(m, x):
    """Four significant bits, and subnormals 2^-9 apart."""
    limit = 240.0 if m.has("saturates-at-fnuz-limit") else E4M3_MAX
    x = x.clamp(-limit, limit)
    step = torch.exp2((torch.frexp(x).exponent - 4).clamp_min(-9).to(x.dtype))
    return (x / step).round() * step


def float8_kernel(m, x, weight):
    codes = float8_codes(m, x * X_SCALE), float8_codes(m, weight * WEIGHT_SCALE)
    scale = X_SCALE * (X_SCALE if m.has("same-scale-twice") else WEIGHT_SCALE)
    return m.spill(m.matmul(*codes) / scale)


# Shapes are (rows, depth, columns).
TABLE = [
    ("int8_matmul", F32, (24, 256, 48), "heavy",
     "lowest-code-clipped undeclared-tf32 last-group-stale-scale"),
    ("int8_matmul", F16, (24, 1024, 32), "normal",
     "float16-accumulator last-group-stale-scale"),
    ("int8_matmul", BF16, (24, 1024, 32), "positive",
     "bfloat16-accumulator dropped-tail"),
    ("float8_matmul", F32, (32, 256, 32), "heavy",
     "saturates-at-fnuz-limit bfloat16-intermediate dropped-tail"),
    ("float8_matmul", BF16, (32, 256, 32), "heavy",
     "saturates-at-fnuz-limit same-scale-twice"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        rows, depth, columns = shape
        x = inputs(rows, depth)
        if op == "int8_matmul":
            codes = (inputs.indices(depth * columns, 256) - 128).to(torch.int8).view(depth, -1)
            scales = inputs.gain(depth // GROUP, columns, scale=1e-3).abs()
            yield problem(inputs, [x, codes, scales], int8_matmul, int8_kernel, faults)
        else:
            args = [x, inputs.weight(depth, columns)]
            yield problem(inputs, args, float8_matmul, float8_kernel, faults)
