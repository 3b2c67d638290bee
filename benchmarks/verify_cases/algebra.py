"""Fused epilogues, activations and small linear algebra."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, rand, randn

from .kit import case, custom, normal

_saved, _plans, _space = {}, {}, {}


def dense(x, w, bias):
    return F.linear(x, w, bias).relu()


def dense_in(k, n=12, dtype=torch.float32):
    return normal((10, k), (n, k), (n,), dtype=dtype)


def partials(x, w, size):
    pairs = zip(x.float().split(size, -1), w.float().split(size, -1), strict=True)
    return [a @ b.t() for a, b in pairs]


@case(dense, dense_in(100, dtype=bfloat16))
def split_k_then_the_epilogue(x, w, bias):
    """Bias and activation follow the reduction."""
    return (sum(partials(x, w, 32)) + bias.float()).relu().to(x.dtype)


@case(dense, dense_in(100), dense_in(600))
def split_k_adds_the_bias_in_each_split(x, w, bias):
    """Deep products are split in 512."""
    return sum(p + bias for p in partials(x, w, 512)).relu()


@case(dense, dense_in(40, 24), dense_in(40, 80))
def bias_is_indexed_within_the_tile(x, w, bias):
    """Columns past 64 reuse the first biases."""
    return dense(x, w, bias[torch.arange(len(bias)) % 64])


@case(dense, dense_in(40))
def workspace_cleared_on_each_call(x, w, bias):
    """A buffer that grows, is shared between calls, and never escapes."""
    product = x @ w.t()
    if len(_space.get("sum", ())) < product.numel() or not _space:
        _space["sum"] = torch.empty(product.numel())
    total = _space["sum"][: product.numel()].view(product.shape)
    return total.zero_().add_(bias).add_(product).relu()


def gemm(a, b, out, beta):
    return out.addmm_(a, b, beta=beta)


def gemm_in(beta, fill=None):
    return lambda: (
        randn(9, 20),
        randn(20, 7),
        randn(9, 7) if fill is None else torch.full((9, 7), fill),
        beta,
    )


@case(gemm, gemm_in(0.5))
def gemm_reads_its_output_only_when_asked(a, b, out, beta):
    """The output is also an input, unless beta is zero."""
    product = sum(partials(a, b.t(), 8))
    return out.copy_(product + beta * out if beta else product)


@case(gemm, gemm_in(0.0, 0.0), gemm_in(0.0, torch.nan))
def gemm_multiplies_dirty_memory_by_zero(a, b, out, beta):
    """An uninitialised output may hold NaN."""
    return out.copy_(a @ b + beta * out)


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@case(swiglu, normal((8, 48), dtype=float16))
def swiglu_in_float32(x):
    """The width is even."""
    gate, up = x.float().unflatten(-1, (2, -1)).unbind(-2)
    return (gate * up / (1 + (-gate * 1.4426950408889634).exp2())).to(x.dtype)


@case(swiglu, normal((8, 48), dtype=float16), normal((8, 48), dtype=float16, scale=4, shift=3))
def swiglu_exponentiates_in_half(x):
    """The sigmoid is e over one plus e, in float16."""
    gate, up = x.chunk(2, -1)
    return gate * (gate.exp() / (1 + gate.exp())) * up


def elu(x):
    return F.elu(x)


@case(elu, normal((8, 50)))
def elu_from_two_clamps(x):
    """No branch, and expm1 near zero."""
    return x.clamp(min=0) + x.clamp(max=0).expm1()


@case(elu, normal((8, 50)), normal((8, 50), scale=1e-4))
def elu_subtracts_one_from_exp(x):
    """Small inputs lose their digits."""
    return torch.where(x > 0, x, x.exp() - 1)


def snake(x, rate):
    return x + (x * rate).sin().square() / rate


@case(snake, lambda: (randn(8, 20), rand(20) + 0.5))
def snake_with_a_reciprocal(x, rate):
    """Positive rates, one for each channel."""
    wave = (x * rate).sin()
    return torch.addcmul(x, wave, wave * rate.reciprocal())


def dropped(x, keep, p):
    return x * keep / (1 - p)


def drop_in(p):
    return lambda: (randn(8, 30, requires_grad=True), rand(8, 30) > p, p)


@case(dropped, drop_in(0.2))
def dropout_with_a_given_mask(x, keep, p):
    """A rate below one, and a mask that the backward pass reuses."""
    assert x.shape == keep.shape
    scale = 1 / (1 - p)
    return custom(lambda x: x * scale * keep, lambda g, x: g * scale * keep)(x)


@case(dropped, drop_in(0.5), drop_in(0.1))
def dropout_gradient_scales_by_the_drop_rate(x, keep, p):
    """Right at one half."""
    return custom(lambda x: dropped(x, keep, p), lambda g, x: g * keep / p)(x)


@case(F.mish, normal((8, 30), grad=True), normal((8, 30), grad=True), stateful=True)
def backward_reads_the_latest_forward(x):
    """Two forward calls before a backward pass share one saved input."""
    _saved[x.shape] = x.detach().clone()

    def backward(grad, x):
        x = _saved[x.shape]
        t = F.softplus(x).tanh()
        return grad * (t + x * x.sigmoid() * (1 - t * t))

    return custom(F.mish, backward)(x)


def column_sums(x):
    return x.sum(0)


@case(column_sums, normal((70, 12), dtype=float16))
def bias_gradient_in_striped_partials(x):
    """Rows are dealt to eight float32 accumulators."""
    return sum(x[i::8].float().sum(0) for i in range(8)).to(x.dtype)


@case(column_sums, normal((8, 12), dtype=bfloat16), normal((900, 12), dtype=bfloat16, shift=1))
def bias_gradient_by_atomics_in_bfloat16(x):
    """The sum stalls once it is large."""
    return sum(x.unbind(0), x.new_zeros(x.shape[1:]))


@case(column_sums, normal((20, 12)), normal((40, 12)), stateful=True)
def launch_grid_is_cached_by_width(x):
    """A taller input after a shorter one is summed in part."""
    return x[: _plans.setdefault(x.shape[1:], -(-len(x) // 16)) * 16].sum(0)


def solve(lower, b):
    return torch.linalg.solve_triangular(lower, b, upper=False)


def solve_in(unit):
    return lambda: (randn(10, 10).tril(-1) / 4 + (1 + rand(10) * (not unit)).diag(), randn(10, 3))


@case(solve, solve_in(False))
def substitution_row_by_row(lower, b):
    """A lower triangle with a diagonal away from zero."""
    x = torch.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@case(solve, solve_in(True), solve_in(False))
def substitution_assumes_a_unit_diagonal(lower, b):
    """Never divides."""
    return torch.linalg.solve_triangular(lower, b, upper=False, unitriangular=True)


def definite(n, scale=1.0):
    def build():
        a = randn(n, 2 * n)
        return ((a @ a.t() / n + torch.eye(n)) * scale,)

    return build


@case(torch.linalg.cholesky, definite(9))
def cholesky_by_outer_products(a):
    """Symmetric and positive definite."""
    assert a.ndim == 2
    a, out = a.clone(), torch.zeros_like(a)
    for i in range(len(a)):
        out[i:, i] = a[i:, i] / a[i, i].sqrt()
        a[i:, i:] -= out[i:, i].outer(out[i:, i])
    return out


def log_volume(a):
    return 2 * torch.linalg.cholesky(a).diagonal().log().sum()


@case(log_volume, definite(9))
def log_determinant_from_pivots(a):
    """Elimination without square roots, on a definite matrix."""
    a, total = a.tril() + a.tril(-1).t(), a.new_zeros(())
    while len(a):
        total, a = total + a[0, 0].log(), a[1:, 1:] - (a[1:, 0] / a[0, 0]).outer(a[1:, 0])
    return total


@case(log_volume, definite(9), definite(24, 1e-3))
def log_determinant_multiplies_first(a):
    """The determinant leaves the range of float32."""
    return torch.linalg.cholesky(a).diagonal().square().prod().log()


def gram(x):
    return x @ x.t()


@case(gram, normal((20, 30), dtype=float16))
def gram_mirrors_one_triangle(x):
    """Uses the symmetry."""
    lower = sum(partials(x, x, 16)).tril()
    return (lower + lower.tril(-1).t()).to(x.dtype)


@case(gram, normal((20, 30)), normal((40, 30)))
def gram_never_mirrors_its_tiles(x):
    """Tiles above the diagonal stay empty."""
    tile = torch.arange(len(x)) // 32
    return gram(x) * (tile[:, None] >= tile)


def rotated(quaternion, v):
    w, u = quaternion[:, :1], quaternion[:, 1:]
    return v + 2 * torch.linalg.cross(u, torch.linalg.cross(u, v) + w * v)


@case(rotated, lambda: (F.normalize(randn(10, 4)), randn(10, 3)))
def rotation_by_dot_products(quaternion, v):
    """Unit quaternions; the widths are fixed at four and three."""
    w, u = quaternion[:, :1], quaternion[:, 1:]
    along, size = (u * v).sum(1, keepdim=True), u.square().sum(1, keepdim=True)
    return v * (1 - 2 * size) + 2 * along * u + 2 * w * torch.linalg.cross(u, v)


def shuffled(x, channels, factor):
    assert x.shape[1] == channels * factor**2
    return F.pixel_shuffle(x, factor)


@case(shuffled, lambda: (randn(2, 12, 4, 5), 3, 2))
def pixel_shuffle_by_permuting(x, channels, factor):
    """Two integers that together repeat a size."""
    n, _, h, w = x.shape
    parts = x.reshape(n, channels, factor, factor, h, w).permute(0, 1, 4, 2, 5, 3)
    return parts.clone(memory_format=torch.contiguous_format).view(n, -1, h * factor, w * factor)
