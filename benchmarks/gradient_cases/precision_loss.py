"""Right formulas, with some part computed in less precision than the dtype says."""

import numpy as np
import torch
from _kit import case, custom, kernel, normal, opaque, sigmoid, tf32, through


def epilogue(c, product):
    """`0.6 * c + 0.2 * product`, by a post-op that only has float32."""
    return 0.6 * c.astype(np.float32) + 0.2 * product.astype(np.float32)


def addmm():
    """From a public bug report: the product and the derivatives are float64, the rest is not."""
    return custom(
        kernel(lambda c, a, b: epilogue(c, a @ b)),
        lambda g, c, a, b: (0.6 * g, 0.2 * g @ b.mT, 0.2 * a.mT @ g),
        lambda dc, da, db, c, a, b: 0.6 * dc + 0.2 * (da @ b + a @ db),
    )


@case("precision-loss", "float32")
def addmm_epilogue():
    return addmm(), (normal(2, 3), normal(2, 5, scale=5), normal(5, 3, scale=5))


@case("precision-loss", "float32", mode="forward")
def addmm_epilogue_jvp():
    return addmm(), (normal(3, 2), normal(3, 4), normal(4, 2))


@case("precision-loss", "float32")
def baddbmm_epilogue_in_place():
    def fn(c, a, b):
        out = c.clone().mul_(0.6)
        return out.add_(through(a @ b, torch.float32), alpha=0.2)

    return fn, (normal(2, 2, 2), normal(2, 2, 3), normal(2, 3, 2))


@case("precision-loss", "float32")
def mv_of_an_expanded_vector():
    """From a public bug report: mv with a vector of stride 0."""
    op = opaque(
        lambda a, v: (a @ v).astype(np.float32),
        lambda g, a, v: (np.outer(g, v), a.T @ g),
    )
    return lambda a, v: op(a, v.expand(10)), (normal(5, 10, scale=5), normal(1))


@case("precision-loss", "float32", order=2)
def addr_second_order():
    """From a public bug report: the backward of addr calls the faulty matrix-vector product."""
    mv = custom(
        kernel(lambda a, v: (a @ v).astype(np.float32)),
        lambda g, a, v: (torch.outer(g, v), a.T @ g),
    )
    op = custom(torch.outer, lambda g, u, v: (mv(g, v), mv(g.T, u)))
    return op, (normal(3), normal(4))


@case("precision-loss", "float32", order=2, mode="forward")
def matmul_forward_over_reverse():
    args = normal(2, 3), normal(3, 2)
    return lambda a, b: through(a @ b, torch.float32).sin(), args


@case("precision-loss", "float32")
def attention_with_a_narrow_projection():
    """From a public bug report: later float64 work hides the float32 grid from the output."""
    project = addmm()

    def fn(x, w, bias):
        q = project(bias, x, w)
        return (q @ x.T).softmax(-1) @ x

    return fn, (normal(3, 4), normal(4, 4), normal(3, 4))


@case("precision-loss", "float32")
def backward_only():
    op = opaque(lambda x: np.logaddexp(0, x), lambda g, x: (g * sigmoid(x)).astype(np.float32))
    return op, (normal(8),)


@case("precision-loss", "float32")
def softmax_cast_to_float():
    return lambda x: x.float().softmax(-1).to(x.dtype), (normal(2, 5),)


@case("precision-loss", "float32")
def complex_norm_in_complex64():
    """From a public bug report: a complex128 norm, here on a library with no double type."""

    def fn(z):
        return torch.linalg.vector_norm(z.to(torch.complex64), dim=1).double()

    return fn, (normal(3, 4, dtype=torch.complex128),)


@case("precision-loss", "bfloat16")
def float32_with_bfloat16_inside():
    op = custom(lambda x: through(x.tanh(), torch.bfloat16), lambda g, x: g / x.cosh().square())
    return op, (normal(10, dtype=torch.float32),)


@case("precision-loss", "float16", "tf32")
def backward_in_float16():
    op = opaque(np.sin, lambda g, x: (g * np.cos(x)).astype(np.float16))
    return op, (normal(12),)


@case("precision-loss", "tf32", "float16")
def float32_matmul_in_tf32():
    op = opaque(
        lambda a, b: tf32(a) @ tf32(b),
        lambda g, a, b: (tf32(g) @ tf32(b.T), tf32(a.T) @ tf32(g)),
        only=torch.float32,
    )
    return op, (normal(3, 4, dtype=torch.float32), normal(4, 3, dtype=torch.float32))
