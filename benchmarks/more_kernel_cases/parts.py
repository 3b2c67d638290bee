"""Pieces of kernels that several families share."""

import torch


def dot(m, a, b, dim=-1):
    return m.sum(m.store(a * b), dim)


def sigmoid(m, x):
    return m.store(m.div(1.0, 1 + m.exp(-x)))


def tanh(m, x):
    return m.store(m.approximate(x.tanh()) if m.fast else x.tanh())


def log(m, x):
    return m.approximate(x.log()) if m.fast else x.log()


def doubling_scan(combine, x):
    """Hillis and Steele's inclusive scan of the last dimension."""
    step = 1
    while step < x.shape[-1]:
        x = torch.cat([x[..., :step], combine(x[..., :-step], x[..., step:])], -1)
        step *= 2
    return x
