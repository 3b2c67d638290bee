"""The scaled Bessel functions i0e and i1e, by Chebyshev series either side of 8, as in Cephes."""

from functools import cache

import numpy as np
import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32

from .parts import held

SPLIT = 8.0


def bessel(x):
    return torch.special.i0e(x), torch.special.i1e(x)


@cache
def coefficients(order, is_far):
    def smooth_part(t):
        x = torch.from_numpy(2 * SPLIT / (t + 1) if is_far else (t + 1) * SPLIT / 2)
        return (bessel(x)[order] * (x.sqrt() if is_far else x**-order)).numpy()

    return np.polynomial.chebyshev.chebinterpolate(smooth_part, 10 if is_far else 20).tolist()


def clenshaw(m, terms, t):
    if m.has("mistyped-coefficient"):
        terms = [*terms[:4], terms[4] * 1.001, *terms[5:]]
    if m.has("first-term-halved"):
        terms = [terms[0] / 2, *terms[1:]]
    last = before = torch.zeros_like(t)
    for term in terms[:0:-1]:
        if m.order in ("serial", "split"):
            last, before = 2 * t * last - before + term, last
        elif m.order == "pairwise":  # a fused multiply-add
            last, before = (2 * t.double() * last + (term - before)).to(t.dtype), last
        else:
            last, before = 2 * t * last + (term - before), last
    return t * last - before + terms[0]


def kernel(m, x):
    size = x.abs()
    is_far = (x if m.has("branch-on-signed-value") else size) > (
        4 if m.has("early-split") else SPLIT
    )
    near_t = held(m, size.clamp_max(SPLIT) * (2 / SPLIT) - 1)
    far_t = held(m, m.div(2 * SPLIT, size.clamp_min(1)) - 1)
    outputs = []
    for order in (0, 1):
        near = m.store(clenshaw(m, coefficients(order, False), near_t)) * size**order
        far = m.store(clenshaw(m, coefficients(order, True), far_t)) * m.rsqrt(size.clamp_min(1))
        outputs.append(torch.where(is_far, far, near))
    return outputs[0], outputs[1] * (1 if m.has("sign-lost") else x.sign())


TABLE = [
    (F32, (50, 101), "wide", "mistyped-coefficient float16-intermediate early-split"),
    (F32, (37, 90), "large", "branch-on-signed-value one-wrong-element"),
    (F16, (60, 77), "heavy", "bfloat16-intermediate branch-on-signed-value"),
    (BF16, (45, 120), "wide", "sign-lost first-term-halved"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "bessel", dtype, shape, kind)
        yield problem(inputs, [inputs(*shape)], bessel, kernel, faults)
