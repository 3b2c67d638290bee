"""Wrong derivatives. Each docstring or name says what was broken."""

import numpy as np
import torch
import torch.nn.functional as F
from _kit import (
    case,
    custom,
    kernel,
    leaf,
    normal,
    opaque,
    sigmoid,
    softmax,
    softmax_backward,
    uniform,
)


@case("bug")
def wrong_sign():
    return opaque(np.cos, lambda g, x: g * np.sin(x)), (normal(6),)


@case("bug")
def layer_norm_missing_term():
    """The backward treats the variance as a constant."""

    def forward(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    def backward(g, x):
        return (g - g.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    return opaque(forward, backward), (normal(2, 8),)


@case("bug")
def stray_detach():
    return lambda x: x / x.norm(dim=1, keepdim=True).detach(), (normal(2, 5),)


@case("bug")
def factor_off_by_a_thousandth():
    return opaque(np.tanh, lambda g, x: 1.001 * g / np.cosh(x) ** 2), (normal(8),)


@case("bug")
def mean_divides_by_n_minus_one():
    """With 1024 elements the gradient is 0.1% too large."""
    op = custom(torch.mean, lambda g, x: g.expand_as(x) / (x.numel() - 1))
    return lambda u, v: op(torch.outer(u, v)), (normal(32), normal(32))


@case("bug")
def float32_factor_off_by_five_percent():
    op = opaque(softmax, lambda g, x: 1.05 * softmax_backward(g, x), only=torch.float32)
    return op, (normal(2, 5, dtype=torch.float32),)


@case("bug")
def float16_silu_missing_term():
    op = opaque(lambda x: x * sigmoid(x), lambda g, x: g * sigmoid(x), only=torch.float16)
    return op, (normal(8, dtype=torch.float16),)


@case("bug")
def bfloat16_square_missing_factor():
    return custom(torch.square, lambda g, x: g * x), (normal(8, dtype=torch.bfloat16),)


@case("bug")
def missing_conjugate():
    args = normal(4, dtype=torch.complex128), normal(4, dtype=torch.complex128)
    return custom(torch.mul, lambda g, a, b: (g * b, g * a)), args


@case("bug")
def transposed():
    op = opaque(np.matmul, lambda g, a, b: (g @ b, a.T @ g))
    return op, (normal(3, 3), normal(3, 3))


@case("bug")
def last_element_wrong():
    """The scalar tail after the vector loop forgets to multiply by the result."""

    def backward(g, x):
        return np.append(g[:-1] * np.exp(x[:-1]), g[-1])

    return opaque(np.exp, backward), (uniform(0.1, 0.5, 65),)


@case("bug")
def ignores_the_incoming_gradient():
    """Right for `.sum().backward()` and for nothing else."""
    return custom(torch.sin, lambda g, x: x.cos()), (normal(5),)


@case("bug")
def overwrites_repeated_indices():
    index = np.array([0, 2, 2, 3, 1, 2])

    def backward(g, x):
        out = np.zeros_like(x)
        out[index] += g
        return out

    return opaque(lambda x: x[index], backward), (normal(4),)


@case("bug", order=2)
def second_order_detached_factor():
    """The first derivative is right."""
    return custom(lambda x: x**3, lambda g, x: 3 * g * x * x.detach()), (normal(5),)


@case("bug", order=2)
def second_order_wrong_sign():
    """The first derivative is right."""
    backward = opaque(
        lambda g, x: g * np.cos(x), lambda h, g, x: (h * np.cos(x), h * g * np.sin(x))
    )
    return custom(kernel(np.sin), backward), (normal(5),)


@case("bug", mode="forward")
def jvp_missing_term():
    """The backward is right."""
    op = custom(torch.mm, lambda g, a, b: (g @ b.T, a.T @ g), lambda da, db, a, b: da @ b)
    return op, (normal(2, 3), normal(3, 2))


@case("bug", mode="forward")
def jvp_off_by_a_thousandth():
    """The backward is right."""
    op = opaque(np.exp, lambda g, x: g * np.exp(x), lambda t, x: 0.9991 * t * np.exp(x))
    return op, (normal(6),)


def rrelu_noise(x):
    return torch.where(x > 0, 1.0, torch.rand_like(x))


@case("bug", "zero-gradient")
def rrelu_noise_zeroed():
    """From a public bug report: a fallback never copies the noise back to the saved tensor."""
    op = custom(lambda x, noise: x * rrelu_noise(x), lambda g, x, n: (g * n, None))
    return lambda x: op(x, torch.zeros_like(x)), (normal(20),)


@case("bug", "zero-gradient")
def rrelu_noise_zeroed_in_place():
    """From a public bug report."""

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            ctx.noise = torch.zeros_like(x)
            return x.mul_(rrelu_noise(x))

        @staticmethod
        def backward(ctx, g):
            return g * ctx.noise

    return lambda x: InPlace.apply(x.clone()), (normal(20),)


@case("bug", "zero-gradient", order=2)
def rrelu_noise_zeroed_second_order():
    """From a public bug report: only the double backward sees the zeroed noise."""
    scale = custom(torch.mul, lambda h, g, noise: (h * torch.zeros_like(noise), None))
    op = custom(torch.mul, lambda g, x, noise: (scale(g, noise), None))
    return lambda x: op(x, rrelu_noise(x.detach())), (normal(20),)


@case("bug", "non-finite")
def nan_from_the_unused_branch():
    return lambda x: torch.where(x > 0, x**1.5, -x), (leaf([0.5, -2.0, 3.0]),)


@case("bug", "non-finite")
def softplus_backward_overflows():
    op = custom(F.softplus, lambda g, x: g * x.exp() / (1 + x.exp()))
    return op, (leaf([0.3, -1.2, 800.0, 2.0]),)


@case("bug", "non-finite", order=2)
def complex_inf_norm_second_order():
    """From a public bug report: the double backward takes 0/0 at the elements that lost."""

    def backward(g, z):
        winner = z.abs() == z.abs().max()
        kept = z * winner
        size = (kept.real**2 + kept.imag**2).sqrt()
        return g * kept / torch.where(winner, size, 1.0)

    op = custom(lambda z: z.abs().max(), backward)
    return op, (normal(5, dtype=torch.complex128),)


def racy_gather(size, shape, lost, dtype):
    """A weighted gather whose backward loses a random share of its updates."""
    rng = np.random.default_rng(0)
    index, weight = rng.integers(size, size=shape), rng.normal(size=shape)

    def backward(g, x):
        out, landed = np.zeros_like(x), rng.random(shape) > lost
        np.add.at(out, index[landed], (g[:, None] * weight)[landed])
        return out

    op = opaque(lambda x: (weight * x[index]).sum(1), backward)
    return op, (normal(size, dtype=dtype),)


@case("bug", "race")
def racy_scatter():
    return racy_gather(4, (3, 32), lost=0.1, dtype=torch.float64)


@case("bug", "race")
def float32_rarely_racy_scatter():
    return racy_gather(6, (4, 32), lost=0.01, dtype=torch.float32)


@case("bug")
def tiny_gradient_doubled():
    """Every entry is far below atol=1e-5."""
    op = opaque(lambda x: 1e-8 * np.sin(x), lambda g, x: 2e-8 * g * np.cos(x))
    return op, (normal(6),)


@case("bug")
def tiny_gradient_beside_a_large_one():
    """The gradient of the weight-decay term has the wrong sign."""
    op = custom(
        lambda x, w: x.square().sum() + 1e-7 * w.square().sum(),
        lambda g, x, w: (2 * g * x, -2e-7 * g * w),
    )
    return op, (normal(4), normal(4))


@case("bug")
def dropout_backward_unscaled():
    op = custom(lambda x, keep: x * keep / 0.8, lambda g, x, keep: (g * keep, None))
    return lambda x: op(x, torch.rand_like(x) < 0.8), (normal(12),)


@case("bug")
def wrong_slope_beside_a_kink():
    """One input is at the kink, which does not excuse the others."""
    op = custom(lambda x: F.leaky_relu(x, 0.2), lambda g, x: torch.where(x > 0, g, 0.01 * g))
    return op, (leaf([1.3, 0.0, -0.7, -2.1, 0.4]),)


@case("bug")
def tie_counted_twice():
    """Both maxima get the whole gradient, which is no subgradient."""
    op = custom(torch.amax, lambda g, x: g * (x == x.amax()))
    return op, (leaf([0.2, 1.5, -0.3, 1.5]),)
