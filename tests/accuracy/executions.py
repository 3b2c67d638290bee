"""Correct kernels other than PyTorch's. Each really computes in the format that it names."""

import math
from functools import cache
from itertools import accumulate, combinations

import torch
import torch.nn.functional as F
from scoring.instructions import BY_NAME

# Summation orders. Each adds up the last dimension with `add`, which rounds to the accumulator.


def sequential(terms, add):
    total = torch.zeros(())
    for term in terms.movedim(-1, 0).contiguous():
        total = add(total, term)
    return total


def pairwise(terms, add):
    while terms.shape[-1] > 1:
        terms = add(*_blocks(terms, 2).unbind(-1))
    return terms[..., 0]


def split_k(terms, add):
    return sequential(sequential(_blocks(terms, math.ceil(terms.shape[-1] / 4)), add), add)


def vector_lanes(terms, add):
    return pairwise(sequential(_blocks(terms, 8).mT, add), add)


ORDERS = sequential, pairwise, split_k, vector_lanes


def _blocks(terms, width):
    return F.pad(terms, (0, -terms.shape[-1] % width)).unflatten(-1, (-1, width))


def in_each_order(op, x, accumulator):
    """`op(x)` by the name of each order, for an op that is one affine map of each row of `x`."""
    start, columns, weights = _affine_map(op, x.shape[-1])
    products = x.float()[:, columns] * weights
    terms = torch.cat([start.expand(len(x), -1)[..., None], products], -1)

    def add(total, term):
        return (total + term).to(accumulator).float()

    return {order.__name__: order(terms, add).to(x.dtype) for order in ORDERS}


@cache
def _affine_map(op, width):
    """For each result in a row: its start, the columns that it adds, and their weights."""
    start = op(torch.zeros(1, width, dtype=torch.float64)).flatten()
    matrix = (op(torch.eye(width, dtype=torch.float64)).reshape(width, -1) - start).T
    is_used = matrix != 0
    columns = is_used.argsort(dim=1, descending=True, stable=True)[:, : is_used.sum(1).max()]
    return start.float(), columns, matrix.gather(1, columns).float()


# Elementary functions


def in_float32(function):
    """As a 16-bit kernel works in its registers."""

    def kernel(x):
        y = function(x.to(torch.promote_types(x.dtype, torch.float32)))
        return y if y.is_complex() else y.to(x.dtype)

    return kernel


def shortened(x, bits, rounding=torch.round):
    """With a significand of this many bits."""
    if x.is_complex():
        return torch.complex(shortened(x.real, bits, rounding), shortened(x.imag, bits, rounding))
    significand, exponent = x.double().frexp()
    return torch.ldexp(rounding(significand * 2**bits).double(), exponent - bits).to(x.dtype)


def library_within(ulps, function):
    """Stands in for a GPU's math library, whose stated errors no CPU's library comes near."""

    def kernel(x):
        y = shortened(function(x.double()), 23 - int(math.log2(ulps)))
        return y.to(torch.complex64 if y.is_complex() else x.dtype)

    return kernel


@in_float32
def exp_by_exp2(x):
    return torch.exp2(x * math.log2(math.e))


@in_float32
def erf_by_polynomial(x):
    """Abramowitz and Stegun, 7.1.26."""
    t, series = 1 / (1 + 0.3275911 * x.abs()), 0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return x.sign() * (1 - series * torch.exp(-x * x))


# Scans, linear algebra and transforms, with every step stored in the dtype of `x`


def running_product(x):
    return torch.stack(list(accumulate(x.T, torch.mul)), 1)


def running_logsumexp(x):
    return torch.stack(list(accumulate(x.T, torch.logaddexp)), 1)


def gauss_jordan_inverse(a):
    size = a.shape[-1]
    both = torch.cat([a, torch.eye(size, dtype=a.dtype).expand_as(a)], -1)
    for k in range(size):
        pivot_row = both[:, k] / both[:, k, k, None]
        both = both - both[:, :, k, None] * pivot_row[:, None]
        both[:, k] = pivot_row
    return both[..., size:]


def jacobi_eigenvalues(a, sweeps=5):
    a = a.clone()
    for p, q in sweeps * list(combinations(range(a.shape[-1]), 2)):
        # In float64 and rounded once, so that no CPU's library has a say.
        angle = (2 * a[:, p, q] / (a[:, q, q] - a[:, p, p])).double().atan().nan_to_num() / 2
        cos, sin = (each.to(a.dtype)[:, None] for each in (angle.cos(), angle.sin()))
        for side in (a, a.mT):
            first, second = side[:, p], side[:, q]
            side[:, p], side[:, q] = cos * first - sin * second, sin * first + cos * second
    return a.diagonal(0, 1, 2).sort().values


def radix_2_fft(z, dtype):
    if (length := z.shape[-1]) == 1:
        return z

    def stored(y):
        return torch.complex(y.real.to(dtype).float(), y.imag.to(dtype).float())

    even, odd = radix_2_fft(z.unflatten(-1, (-1, 2)).movedim(-1, 0), dtype)
    angles = torch.arange(length // 2, dtype=torch.float64) * (-2 * math.pi / length)
    turned = stored(odd * stored(torch.exp(1j * angles)))
    return stored(torch.cat([even + turned, even - turned], -1))


# Matrix units


def tf32_matmul(a, b, rounding=torch.round):
    return shortened(a, 11, rounding) @ shortened(b, 11, rounding)


def toward_zero_matmul(a, b):
    """On Volta, whose tensor cores lose the most."""
    return BY_NAME["volta-float16"](a, b)


def narrow_split_k_matmul(a, b):
    """Eight partial sums, which are added up in the operands' dtype."""
    pairs = zip(a.float().chunk(8, -1), b.float().chunk(8), strict=True)
    return sum((left @ right).to(a.dtype) for left, right in pairs)
