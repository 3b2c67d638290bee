"""One step of decoding: a paged cache, grouped heads, a window, capped scores and split keys."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from more_kernel_cases.parts import log, tanh

GROUP, WINDOW, CAP, SPLIT, PAGE = 4, 150, 30.0, 64, 16


def gathered(cache, pages):
    return cache[pages].flatten(0, 1).transpose(0, 1)


def decode(q, k_cache, v_cache, pages):
    k, v = (gathered(c, pages).repeat_interleave(GROUP, 0) for c in (k_cache, v_cache))
    scores = CAP * torch.tanh(torch.einsum("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5 / CAP)
    too_old = torch.arange(k.shape[1]) < k.shape[1] - WINDOW
    weights = scores.masked_fill(too_old, -torch.inf).softmax(-1)
    return torch.einsum("hqk,hkd->hqd", weights, v)


def kernel(m, q, k_cache, v_cache, pages):
    if m.has("stale-page"):
        pages = torch.cat([pages[:-2], pages[:1], pages[-1:]])
    k, v = (
        gathered(c, pages)[:, -WINDOW - m.has("window-off-by-one") :] for c in (k_cache, v_cache)
    )
    heads = torch.arange(len(q))
    owners = heads % len(k) if m.has("heads-tiled") else heads // GROUP
    outputs, totals = [], []
    for keys, values in zip(k[owners].split(SPLIT, 1), v[owners].split(SPLIT, 1), strict=True):
        scores = m.spill(m.matmul(q, keys.mT) * q.shape[-1] ** -0.5)
        if not m.has("no-cap"):
            scores = m.store(CAP * tanh(m, m.div(scores, CAP)))
        peak = scores.amax(-1, keepdim=True)
        weights = m.exp(scores - peak)
        total = m.sum(weights)
        outputs.append(m.store(m.div(m.matmul(m.narrow(weights), values), total)))
        totals.append(peak + (total.log2() if m.has("log2-in-merge") else log(m, total)))
    totals = torch.stack(totals)
    shares = m.exp(totals - totals.amax(0))
    return m.div((shares * torch.stack(outputs)).sum(0), shares.sum(0))


TABLE = [
    (F32, (8, 4, 64), "normal", "no-cap undeclared-tf32 window-off-by-one float16-intermediate"),
    (F16, (16, 2, 128), "normal", "stale-page log2-in-merge bfloat16-intermediate"),
    (BF16, (16, 4, 64), "normal", "heads-tiled window-off-by-one log2-in-merge"),
    (BF16, (8, 4, 64), "wide", "no-cap stale-page"),
]


def problems(seed):
    for dtype, (heads, length, width), kind, faults in TABLE:
        inputs = Inputs(seed, "decode", dtype, (heads, length, width), kind)
        caches = [inputs.normal(24, PAGE, heads // GROUP, width) for _ in range(2)]
        pages = torch.randperm(24, generator=inputs.generator)[:14]
        yield problem(
            inputs, [inputs(heads, length, width), *caches, pages], decode, kernel, faults
        )
