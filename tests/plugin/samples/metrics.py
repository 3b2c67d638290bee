"""Ways to compare two tensors that kernel libraries write for themselves."""

import math

import numpy as np
import torch.nn.functional as F


def cosine(a, b):
    return F.cosine_similarity(a.flatten().float(), b.flatten().float(), dim=0).item()


def decibels(signal, noisy):
    power, noise = float(signal.square().sum()), float((signal - noisy).square().sum())
    return 10 * math.log10(power / noise) if noise else math.inf


def pearson(a, b):
    a = a.flatten().double()
    b = b.flatten().double()
    a = a - a.mean()
    b = b - b.mean()
    return (a @ b) / (a.norm() * b.norm())


def correlates(golden, result, least):
    r = np.corrcoef(golden.numpy().ravel(), result.numpy().ravel())[0, 1]
    return r >= least, f"correlation {r}"


def check_ratio(name, ref, out, limit):
    if (ref - out).abs().max().item() == 0:
        return
    error = (ref - out).square().mean().sqrt().item()
    ratio = error / (ref.square().mean().sqrt().item() + 1e-8)
    assert ratio < limit, name


def check_elements(first, second, rtol, atol):
    gap = (first - second).abs()
    allowed = atol + rtol * second.abs()
    wrong = gap > allowed
    wrong |= first.isinf() != second.isinf()
    count = wrong.sum().item()
    is_fine = count == 0
    if not is_fine:
        raise RuntimeError(f"{count} elements differ")


def check_above(value, least):
    assert value > least
