"""cumsum and logcumsumexp: left to right, by doubling, or in tiles with a carry."""

import numpy as np
import torch
from kernel_cases.common import Inputs, problem, with_numpy
from kernel_cases.machine import BF16, F16, F32, F64, rounded, running_sum

from .parts import doubling_scan, log


def narrow_prefix_sums(x, dtype):
    sums = [x[..., 0]]
    for term in x.unbind(-1)[1:]:
        sums.append(rounded(sums[-1] + term, dtype))
    return torch.stack(sums, -1)


def prefix_sums(m, x):
    if dtype := m.narrowed("accumulator"):
        return narrow_prefix_sums(x, dtype)
    if m.order == "serial":
        return running_sum(x * m.prescale) / m.prescale
    if m.order == "pairwise":
        return doubling_scan(torch.add, x)
    width = {"library": 32, "split": 128, "shuffled": 5 + 3 * m.salt}[m.order]
    tiles, carry = [], 0.0
    for tile in x.split(width, -1):
        tiles.append(running_sum(tile) + carry)
        carry = tiles[-1][..., -1:]
    return torch.cat(tiles, -1)


def cumsum_kernel(m, x):
    if m.has("carry-lost-in-last-tile"):
        return torch.cat([prefix_sums(m, x[..., :-64]), prefix_sums(m, x[..., -64:])], -1)
    if m.has("tile-boundary-counted-twice"):
        x = x.clone()
        x[..., 256] += x[..., 255]
    sums = prefix_sums(m, m.spill(x))
    return sums - x if m.has("exclusive") else sums


def logcumsumexp_kernel(m, x):
    if m.has("reversed"):
        x = x.flip(-1)
    peak = x.amax(-1, keepdim=True)
    sums = m.store(prefix_sums(m, m.spill(m.exp(m.store(x - peak)))))
    return m.store(log(m, sums + 1e-6 if m.has("eps-inside-log") else sums)) + peak


@with_numpy
def numpy_cumsum(x):
    return x.cumsum(-1, np.promote_types(x.dtype, np.float32)).astype(x.dtype)


def doubling_logcumsumexp(x):
    return doubling_scan(torch.logaddexp, x.to(torch.promote_types(x.dtype, F32))).to(x.dtype)


OPS = {
    "cumsum": (lambda x: x.cumsum(-1), cumsum_kernel, {"numpy": numpy_cumsum}),
    "logcumsumexp": (
        lambda x: torch.logcumsumexp(x, -1),
        logcumsumexp_kernel,
        {"doubling": doubling_logcumsumexp},
    ),
}

TABLE = [
    ("cumsum", F32, (24, 2048), "positive",
     "tile-boundary-counted-twice float16-intermediate exclusive"),
    ("cumsum", F64, (24, 1000), "heavy",
     "float32-accumulator carry-lost-in-last-tile"),
    ("cumsum", F16, (32, 1024), "normal",
     "float16-accumulator tile-boundary-counted-twice"),
    ("cumsum", BF16, (32, 768), "positive",
     "bfloat16-accumulator carry-lost-in-last-tile"),
    ("logcumsumexp", F32, (32, 500), "normal",
     "eps-inside-log bfloat16-intermediate reversed"),
    ("logcumsumexp", F64, (32, 200), "normal",
     "float32-accumulator eps-inside-log"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        reference, kernel, correct = OPS[op]
        yield problem(inputs, [inputs(*shape)], reference, kernel, faults, correct=correct)
