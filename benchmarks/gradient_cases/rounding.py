"""Right gradients. Any alarm here is a false one."""

import numpy as np
import torch
import torch.nn.functional as F
from _kit import (
    case,
    custom,
    leaf,
    normal,
    opaque,
    sigmoid,
    softmax,
    softmax_backward,
    uniform,
)


@case("rounding")
def layer_norm():
    args = normal(3, 6), normal(6), normal(6)
    return lambda x, w, b: F.layer_norm(x, (6,), w, b), args


@case("rounding")
def opaque_softplus():
    op = opaque(lambda x: np.logaddexp(0, x), lambda g, x: g * sigmoid(x))
    return op, (normal(8),)


@case("rounding", order=2)
def conv_second_order():
    return lambda x, w: F.conv1d(x, w).tanh(), (normal(1, 2, 5), normal(2, 2, 3))


@case("rounding", mode="forward")
def attention_jvp():
    args = normal(3, 4), normal(3, 4), normal(3, 2)
    return lambda q, k, v: (q @ k.T / 2).softmax(-1) @ v, args


@case("rounding", order=2, mode="forward")
def addmv_forward_over_reverse():
    args = normal(3), normal(3, 4), normal(4)
    return lambda c, a, v: torch.addmv(c, a, v, beta=0.6, alpha=0.2).sin(), args


@case("rounding")
def in_place_on_a_view():
    def fn(x, w):
        y = x.clone()
        y[:, 1:].mul_(w)
        return y.sigmoid_()

    return fn, (normal(3, 4), normal(3))


@case("rounding")
def small_integers():
    """Every value fits in bfloat16, yet nothing is computed below float64."""
    op = opaque(np.matmul, lambda g, a, b: (g @ b.T, a.T @ g))
    return op, (leaf([[1, 2], [3, 4]]), leaf([[2, -1], [0, 5]]))


@case("rounding")
def floor_has_zero_gradient():
    return torch.floor, (leaf([0.4, 1.5, -2.3, 7.6]),)


@case("rounding")
def complex_addbmm():
    """From a public bug report: addbmm in complex128."""
    shapes = (2, 2), (2, 2, 3), (2, 3, 2)
    return torch.addbmm, tuple(normal(*s, dtype=torch.complex128) for s in shapes)


@case("rounding")
def complex_conjugate_in_place():
    """From a public bug report: conj_physical_, on a back end that has it."""
    return lambda z: (z * z).conj_physical_(), (normal(5, dtype=torch.complex128),)


@case("rounding", order=2)
def complex_inf_norm_second_order():
    """From a public bug report: the infinity norm, on a back end that has it right."""
    args = (normal(2, 4, dtype=torch.complex128),)
    return lambda z: torch.linalg.vector_norm(z, torch.inf, dim=1), args


@case("rounding")
def complex64_fft():
    return lambda z: torch.fft.fft(z) * z, (normal(8, dtype=torch.complex64),)


@case("rounding")
def float32_linear_gelu():
    args = tuple(normal(*s, dtype=torch.float32) for s in [(3, 5), (4, 5), (4,)])
    return lambda x, w, b: F.gelu(F.linear(x, w, b)), args


@case("rounding")
def float32_opaque_softmax():
    op = opaque(softmax, softmax_backward, only=torch.float32)
    return op, (normal(2, 6, dtype=torch.float32),)


@case("rounding")
def float32_cross_entropy():
    return F.cross_entropy, (normal(4, 5, dtype=torch.float32), torch.arange(4))


@case("rounding", order=2)
def float32_second_order():
    return lambda x: x.logsumexp(-1), (normal(2, 4, dtype=torch.float32),)


@case("rounding")
def float16_softmax():
    return lambda x: x.softmax(-1), (normal(2, 5, dtype=torch.float16),)


@case("rounding")
def float16_opaque_silu():
    op = opaque(
        lambda x: x * sigmoid(x),
        lambda g, x: g * sigmoid(x) * (1 + x * sigmoid(-x)),
        only=torch.float16,
    )
    return op, (normal(8, dtype=torch.float16),)


@case("rounding")
def bfloat16_rms_norm():
    args = normal(3, 8, dtype=torch.bfloat16), normal(8, dtype=torch.bfloat16)
    return lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w, args


@case("rounding")
def bfloat16_opaque_matmul():
    op = opaque(np.matmul, lambda g, a, b: (g @ b.T, a.T @ g), only=torch.bfloat16)
    return op, (normal(3, 4, dtype=torch.bfloat16), normal(4, 2, dtype=torch.bfloat16))


@case("rounding")
def large_inputs():
    """A step of 1e-6 is below the spacing of the inputs."""
    return lambda x: x * x.log(), (uniform(1e10, 9e10, 6),)


@case("rounding")
def tiny_inputs():
    """A step of 1e-6 leaves the domain."""
    return opaque(np.log, lambda g, x: g / x), (uniform(1e-9, 9e-9, 6),)


@case("rounding")
def large_offset_in_output():
    return lambda x: 1e10 + x.sin(), (normal(6),)


@case("rounding")
def fast_oscillation():
    op = opaque(lambda x: np.sin(3e5 * x), lambda g, x: 3e5 * g * np.cos(3e5 * x))
    return op, (uniform(0.1, 1, 6),)


@case("rounding")
def close_to_a_pole():
    return lambda x: 1 / (1 - x), (leaf([1 - 2e-6, 1 + 5e-6, 0.5, 1 - 1e-5]),)


@case("rounding", accept=["ill-posed"])
def close_to_a_kink():
    return F.relu, (leaf([1.0, 3e-7, -0.8, -2e-7]),)


@case("rounding")
def empty_group_norm():
    """From a public bug report: an input of size (1, 0, 1)."""
    return lambda x: F.group_norm(x, 1), (normal(1, 0, 1),)


@case("rounding")
def empty_inner_dimension():
    return torch.addmm, (normal(2, 3), normal(2, 0), normal(0, 3))


@case("rounding")
def sparse_output():
    """From a public bug report: to_sparse."""
    return lambda x: x.to_sparse(), (uniform(0.5, 2, 3, 3),)


@case("rounding", order=2)
def sparse_output_second_order():
    return lambda x: x.exp().to_sparse(), (normal(2, 3),)


def unordered_index_add(size, index, values, rng):
    """Add every value, in an order that changes from call to call as atomics do."""
    order = torch.from_numpy(rng.permutation(index.numel()))
    total = values.new_zeros(size)
    return total.index_add(0, index.flatten()[order], values.flatten()[order])


@case("rounding", "nondeterministic")
def unordered_max_pool():
    """From a public bug report: overlapping max_pool2d windows, here under a linear head."""
    rng, head = np.random.default_rng(0), torch.randn(3, 36, dtype=torch.float64)

    def pool(x):
        return F.max_pool2d(x, 5, stride=1, padding=2, return_indices=True)

    def backward(g, x):
        return unordered_index_add(36, pool(x)[1], g, rng).view_as(x)

    op = custom(lambda x: pool(x)[0], backward)
    x = leaf(torch.randperm(36).view(1, 6, 6) / 7)
    return lambda x: head @ op(x).flatten(), (x,)


@case("rounding", "nondeterministic", order=2)
def unordered_index_mean_second_order():
    """From a public bug report: a mean over indexed groups, in second order."""
    rng, index = np.random.default_rng(1), torch.randint(4, (3, 48))
    weight = torch.randn(3, 48, dtype=torch.float64)
    gather = custom(lambda x: x[index], lambda g, x: unordered_index_add(4, index, g, rng))
    return lambda x: (weight * gather(x).sin()).mean(1), (normal(4),)


@case("rounding", "nondeterministic")
def unordered_float32_gather():
    rng, index = np.random.default_rng(2), torch.randint(5, (4, 64))
    weight = torch.randn(4, 64)
    op = custom(
        lambda x: (weight * x[index]).sum(1),
        lambda g, x: unordered_index_add(5, index, g[:, None] * weight, rng),
    )
    return op, (normal(5, dtype=torch.float32),)


@case("rounding")
def dropout():
    return lambda x: F.dropout(x.tanh(), 0.4), (normal(12),)


@case("rounding")
def rrelu():
    """From a public bug report: rrelu in training mode, on a back end that has it right."""
    return lambda x: F.rrelu(x, 0.0, 1.0, training=True), (normal(20),)


@case("rounding")
def bernoulli():
    """From a public bug report: bernoulli, on a back end that obeys the seed."""
    return torch.bernoulli, (uniform(0.2, 0.8, 6),)
