"""A case for each op that rounds, by the op's name. More of one op are named "op, variant".

A case is a function of one matrix `x`, and the other correct kernels for it. Among those must
be the noisiest that the op's rule is meant to cover.
"""

from functools import cache, partial

import torch
import torch.nn.functional as F
from case_kinds import (
    ABOVE_ONE,
    NEAR_ONE,
    ONE_SIGNED,
    UNIT,
    case,
    function,
    general,
    matrix_unit,
    scattered,
    special,
    summed,
)
from executions import (
    erf_by_polynomial,
    exp_by_exp2,
    gauss_jordan_inverse,
    in_float32,
    jacobi_eigenvalues,
    narrow_split_k_matmul,
    radix_2_fft,
    running_logsumexp,
    running_product,
    sequential,
    tf32_matmul,
    toward_zero_matmul,
)

aten = torch.ops.aten

FLOAT32 = ("float32",)


def weights(x, *shape):
    """Positive, so that the terms have the signs of `x`; and the same in every dtype."""
    return _weights(shape, x.dtype)


@cache
def _weights(shape, dtype):
    drawn = torch.rand(shape, generator=torch.Generator().manual_seed(1))
    return (drawn + 0.25).bfloat16().to(dtype)


def other(x):
    return x.flip(0)


def as_complex(x):
    wide = x if x.dtype is torch.float64 else x.float()
    return torch.complex(wide, other(wide))


def rows(x, *shape):
    """Each row as a tensor of this shape."""
    return x.reshape(len(x), *shape)


def empty(x, *shape):
    return x.new_zeros(len(x), *shape)


BINS = torch.randint(4, (256,), generator=torch.Generator().manual_seed(2))


def bins(x, *shape):
    """For each element of `x`, one of the four results of its row."""
    return BINS.repeat(len(x), 1).reshape(len(x), *shape or [-1])


def flat_bins(x):
    return bins(x) + 4 * torch.arange(len(x))[:, None]


def put_by(op):
    return scattered(lambda x: op(x.new_zeros(4 * len(x)), [flat_bins(x)], x, True))


def bags_by(op, mode):
    def bags(x):
        indices, offsets = torch.arange(256), torch.arange(0, 256, 64)
        return op(x.T.contiguous(), indices, offsets, mode=mode)[0].T

    return scattered(bags)


def pad_backward(op, rank, size, pad):
    shape = (size + 2 * pad) ** rank

    def backward(x):
        grad = rows(x, 1, *[size + 2 * pad] * rank)
        return op(grad, empty(x, 1, *[size] * rank), [pad] * 2 * rank)

    return scattered(backward, shape=(64, shape))


def max_pool_backward(op, *grid, window=None):
    """Every window picks one of four elements."""

    def backward(x):
        sizes = [[window] * len(grid), [1] * len(grid), [0] * len(grid), [1] * len(grid), False]
        pooled = empty(x, 1, *[size + (window or 2) - 1 for size in grid])
        picked = op(rows(x, 1, *grid), pooled, *sizes * bool(window), bins(x, 1, *grid))
        return picked.flatten(1)[:, :4]

    return scattered(backward)


def upsample_backward(op, *grid):
    return scattered(lambda x: op(rows(x, 1, *grid), grid, [len(x), 1, *[2] * len(grid)]))


def avg_pool_backward(op, *grid):
    def backward(x):
        pooled, ones = empty(x, 1, *[size + 3 for size in grid]), [1] * len(grid)
        window, padding = [4] * len(grid), [0] * len(grid)
        return op(rows(x, 1, *grid), pooled, window, ones, padding, False, True, None)

    return summed(in_float32(backward), shape=(16, 256))


DIVISORS = torch.linspace(0.3, 0.9, 64)


def division_remainder(op, to_integer):
    by_formula = in_float32(lambda x: x - to_integer(x / DIVISORS) * DIVISORS)
    return case(in_float32(lambda x: op(x, DIVISORS)), by_formula)


def equal_terms(add_up):
    """Each loses the same to a running sum, so that the errors do not average out."""
    kernels = lambda x: add_up(x.repeat(1, 256)), lambda x: sequential(x.repeat(1, 256), torch.add)
    return case(*kernels, on=ONE_SIGNED, settings=FLOAT32, shape=(128, 1))


def fft(x):
    return radix_2_fft(as_complex(x), x.dtype)


def real_fft(x):
    return radix_2_fft(x.float() + 0j, x.dtype)[:, :33]


def inverse_real_fft(x):
    spectrum = torch.cat([x[:, :33], x[:, 1:32].flip(1)], 1)
    return (radix_2_fft(spectrum.float() + 0j, x.dtype).real / 64).to(x.dtype)


def dominant(x):
    """Matrices that need no pivoting."""
    return torch.where(torch.eye(8, dtype=torch.bool), 20, x.reshape(-1, 8, 8))


def symmetric(x):
    matrices = x.reshape(-1, 8, 8)
    return matrices.tril() + matrices.tril(-1).mT


ROUNDING_CASES = {
    # Correctly rounded arithmetic
    "_to_copy": case(lambda x: x.bfloat16().to(x.dtype)),
    "arange": case(lambda x: torch.arange(0.1, 204.85, 0.1, dtype=x.dtype), settings=FLOAT32),
    "add": case(lambda x: x + other(x) * x.flip(1)),
    "sub": case(lambda x: x * x - other(x)),
    "rsub": case(lambda x: 9 - x),
    "mul": case(lambda x: x * other(x)),
    "mul, complex": case(lambda x: as_complex(x) * as_complex(x.flip(1)), settings=FLOAT32),
    "div": case(lambda x: x / other(x), in_float32(lambda x: x * (1 / other(x)))),
    "reciprocal": case(torch.reciprocal, in_float32(lambda x: x.rsqrt() ** 2), on=ONE_SIGNED),
    "sqrt": case(torch.sqrt, in_float32(lambda x: x * x.rsqrt()), on=ONE_SIGNED),
    "fmod": division_remainder(torch.fmod, torch.trunc),
    "remainder": division_remainder(torch.remainder, torch.floor),
    # Elementary functions
    "abs, complex": function(lambda x: as_complex(x).abs(), rule_of="hypot", settings=FLOAT32),
    "acos": function(torch.acos, on=UNIT),
    "acosh": function(torch.acosh, on=ABOVE_ONE),
    "angle": function(lambda x: as_complex(x).angle(), settings=FLOAT32),
    "asin": function(torch.asin, on=UNIT),
    "asinh": function(torch.asinh),
    "atan": function(torch.atan),
    "atan2": function(lambda x: x.atan2(other(x))),
    "atanh": function(torch.atanh, on=UNIT),
    "cos": function(torch.cos),
    "cosh": function(torch.cosh),
    "erf": function(torch.erf, erf_by_polynomial),
    "erfc": function(
        torch.erfc, in_float32(lambda x: exp_by_exp2(-x * x) * torch.special.erfcx(x)), on=(0, 3)
    ),
    "erfinv": function(torch.erfinv, on=UNIT),
    "exp": function(torch.exp, exp_by_exp2),
    "exp, far from zero": function(
        torch.exp, exp_by_exp2, on=(-80, 80), settings=("float32", "bfloat16")
    ),
    "exp2": function(torch.exp2),
    "expm1": function(torch.expm1),
    "hypot": function(lambda x: x.hypot(other(x))),
    "log": function(torch.log, on=ONE_SIGNED),
    "log10": function(torch.log10, on=ONE_SIGNED),
    "log1p": function(torch.log1p, on=ONE_SIGNED),
    "log2": function(torch.log2, on=ONE_SIGNED),
    "polar": function(lambda x: torch.polar(x.abs(), other(x)), settings=FLOAT32),
    "pow": function(
        lambda x: x ** other(x), in_float32(lambda x: (other(x) * x.log2()).exp2()), on=ONE_SIGNED
    ),
    "pow, cube": function(lambda x: x**3, in_float32(lambda x: x * x * x), settings=FLOAT32),
    "pow, square": case(lambda x: x**2),
    "rsqrt": function(torch.rsqrt, on=ONE_SIGNED, settings=("float32", "bfloat16")),
    "sin": function(torch.sin),
    "sinh": function(torch.sinh),
    "tan": function(torch.tan, in_float32(lambda x: x.sin() / x.cos()), on=UNIT),
    "tanh": function(torch.tanh),
    # Sums, scans and products
    "sum": summed(lambda x: rows(x, 2, -1).sum(-1), shape=(128, 256)),
    "sum, long": summed(lambda x: x.sum(1), shape=(128, 1024)),
    "sum, equal terms": equal_terms(lambda x: x.sum(1)),
    "add, to a sum": summed(lambda x: x.sum(1) + x.new_full([len(x)], 300), shape=(256, 64)),
    "cumsum": summed(lambda x: x.cumsum(1), shape=(128, 64)),
    "prod": case(
        lambda x: x.prod(1), lambda x: running_product(x)[:, -1], on=NEAR_ONE, shape=(256, 32)
    ),
    "cumprod": case(lambda x: x.cumprod(1), running_product, on=NEAR_ONE, shape=(128, 32)),
    "_fft_c2c": case(lambda x: torch.fft.fft(as_complex(x)), fft),
    "_fft_r2c": case(lambda x: torch.fft.rfft(x.float()), real_fft),
    "_fft_c2r": case(in_float32(lambda x: torch.fft.irfft(x[:, :33])), inverse_real_fft),
    # Matrix products
    "mm": summed(lambda x: x @ weights(x, 256, 8)),
    "mm, equal terms": equal_terms(lambda x: x @ x.new_ones(256, 1)),
    "mm, tf32": matrix_unit("tf32", tf32_matmul, partial(tf32_matmul, rounding=torch.trunc)),
    "mm, toward zero": matrix_unit(
        "toward_zero", toward_zero_matmul, reference=lambda a, b: a.float() @ b.float()
    ),
    "mm, narrow partial sums": matrix_unit("narrow_split_k", narrow_split_k_matmul),
    "bmm": summed(
        lambda x: (rows(x, 2, -1).transpose(0, 1) @ weights(x, 2, 128, 4)).transpose(0, 1)
    ),
    "bmm, convolution": summed(lambda x: F.conv2d(rows(x, 16, 4, 4), weights(x, 2, 16, 3, 3))),
    "closecall::inject_error": summed(
        lambda x: torch.addmm(x.new_full([8], 300), x, weights(x, 64, 8)), shape=(64, 64)
    ),
    # Scatters
    "index_add": scattered(lambda x: empty(x, 4).index_add(1, BINS, x)),
    "index_add, equal terms": equal_terms(lambda x: empty(x, 1).index_add(1, 0 * BINS, x)),
    "scatter_add": scattered(lambda x: empty(x, 4).scatter_add(1, bins(x), x)),
    "scatter_reduce": scattered(
        lambda x: empty(x, 4).scatter_reduce(1, bins(x), x, "sum"), rule_of="scatter_add"
    ),
    "index_put": put_by(aten.index_put),
    "_index_put_impl": put_by(aten._index_put_impl),
    "_unsafe_index_put": put_by(aten._unsafe_index_put),
    "put": scattered(lambda x: empty(x, 4).put(flat_bins(x), x, True)),
    "bincount": scattered(lambda x: flat_bins(x).flatten().bincount(x.flatten()).to(x.dtype)),
    "col2im": scattered(lambda x: F.fold(rows(x, 16, 16), (1, 31), (1, 16))),
    "unfold_backward": scattered(
        lambda x: aten.unfold_backward(rows(x, 16, 16), [len(x), 31], 1, 16, 1)
    ),
    "reflection_pad1d_backward": pad_backward(aten.reflection_pad1d_backward, 1, 16, 15),
    "reflection_pad2d_backward": pad_backward(aten.reflection_pad2d_backward, 2, 5, 4),
    "reflection_pad3d_backward": pad_backward(aten.reflection_pad3d_backward, 3, 3, 2),
    "replication_pad1d_backward": pad_backward(aten.replication_pad1d_backward, 1, 2, 31),
    "replication_pad2d_backward": pad_backward(aten.replication_pad2d_backward, 2, 2, 7),
    "replication_pad3d_backward": pad_backward(aten.replication_pad3d_backward, 3, 2, 2),
    "max_pool2d_with_indices_backward": max_pool_backward(
        aten.max_pool2d_with_indices_backward, 16, 16, window=2
    ),
    "max_pool3d_with_indices_backward": max_pool_backward(
        aten.max_pool3d_with_indices_backward, 4, 8, 8, window=2
    ),
    "adaptive_max_pool2d_backward": max_pool_backward(aten.adaptive_max_pool2d_backward, 16, 16),
    "adaptive_max_pool3d_backward": max_pool_backward(aten.adaptive_max_pool3d_backward, 4, 8, 8),
    "upsample_nearest1d_backward": upsample_backward(aten.upsample_nearest1d_backward, 256),
    "upsample_nearest2d_backward": upsample_backward(aten.upsample_nearest2d_backward, 16, 16),
    "upsample_nearest3d_backward": upsample_backward(aten.upsample_nearest3d_backward, 4, 8, 8),
    "_embedding_bag": bags_by(aten._embedding_bag, mode=0),
    "_embedding_bag_forward_only": bags_by(aten._embedding_bag_forward_only, mode=1),
    # Averages
    "avg_pool2d": scattered(lambda x: F.avg_pool2d(rows(x, 1, 16, 16), 7)),
    "avg_pool3d": summed(in_float32(lambda x: F.avg_pool3d(rows(x, 1, 4, 8, 8), 4))),
    "_adaptive_avg_pool2d": scattered(lambda x: F.adaptive_avg_pool2d(rows(x, 1, 16, 16), 3)),
    "_adaptive_avg_pool3d": scattered(lambda x: F.adaptive_avg_pool3d(rows(x, 1, 4, 8, 8), 2)),
    "avg_pool2d_backward": avg_pool_backward(aten.avg_pool2d_backward, 16, 16),
    "avg_pool3d_backward": avg_pool_backward(aten.avg_pool3d_backward, 4, 8, 8),
    "_adaptive_avg_pool2d_backward": scattered(
        lambda x: aten._adaptive_avg_pool2d_backward(rows(x, 1, 16, 16), empty(x, 1, 3, 3))
    ),
    "_adaptive_avg_pool3d_backward": scattered(
        lambda x: aten._adaptive_avg_pool3d_backward(rows(x, 1, 4, 8, 8), empty(x, 1, 2, 2, 2))
    ),
    # The fallback
    "digamma": special(torch.digamma, on=(3, 12)),
    "i0": special(torch.i0),
    "logcumsumexp": general(lambda x: x.logcumsumexp(1), in_float32(running_logsumexp)),
    "linalg_inv_ex": general(
        in_float32(lambda x: torch.linalg.inv(dominant(x))),
        lambda x: gauss_jordan_inverse(dominant(x)),
        settings=("float32", "float16_sums"),
    ),
    "_linalg_eigh": general(
        in_float32(lambda x: torch.linalg.eigvalsh(symmetric(x))),
        in_float32(lambda x: jacobi_eigenvalues(symmetric(x))),
    ),
    "_upsample_bilinear2d_aa": general(
        in_float32(
            lambda x: F.interpolate(x[None, None], (23, 45), mode="bilinear", antialias=True)
        )
    ),
}


def row_sizes(x):
    """Far apart, so that an error which is carried to the wrong place shows."""
    return (2 ** (torch.arange(len(x)) % 8)).to(x.dtype)[:, None]


def normalised(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred * centred).mean(1, keepdim=True).sqrt()


# Several ops in a row. In 16 bits PyTorch is the noisiest kernel, as it stores every step.
PROGRAMS = {
    "norm": normalised,
    "softmax": lambda x: (x * other(x) / 4).exp() / x.exp().sum(1, keepdim=True),
    "scalar": lambda x: (x * other(x)).mean() * x - x.sum(0),
    "constants": lambda x: x * 1.1 / 3 + 0.1,
    "transposes": lambda x: (x * other(x) * row_sizes(x)).T.reshape(-1, 2, 4).sum(1) / 3,
    "shared value": lambda x: (y := x * other(x)) * y - y,
    "scan": lambda x: (x * other(x)).cumsum(1) / 3,
    "product": lambda x: (x * other(x)) @ (x / 3).T,
    "choice": lambda x: (x * other(x)).reshape(-1, 4).topk(2).values * 3,
}
