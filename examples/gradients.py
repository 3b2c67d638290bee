"""The ways in which a new back end fails PyTorch's gradient tests, each rebuilt on the CPU.

gradcheck says "Jacobian mismatch" for most of them. They need quite different repairs.
"""

import numpy as np
import torch
from torch.autograd import Function

import closecall

# Stands for whatever a device does that torch.manual_seed cannot reach.
device_state = np.random.default_rng(0)


class RRelu(Function):
    """A fallback draws the slopes into a copy of the noise tensor, and never copies them back."""

    @staticmethod
    def forward(ctx, x):
        noise = torch.zeros_like(x)
        ctx.save_for_backward(noise)
        slopes = noise.clone().uniform_(1 / 8, 1 / 3).masked_fill_(x > 0, 1)  # the fault
        return x * slopes

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def bernoulli(p):
    """Its gradient, zero, is right. Its draws ignore the seed."""
    draws = torch.from_numpy(device_state.random(p.shape))
    return (draws < p) + 0 * p


def infinity_norm(z):
    """It masks the smaller entries first, and then takes the root of their zeros."""
    squares = z.real**2 + z.imag**2
    return (squares * (squares == squares.max())).sqrt().sum()


class Modulus(Function):
    """Its backward takes the length of the incoming gradient, whose slope at zero is 0 / 0."""

    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.abs()

    @staticmethod
    def backward(ctx, grad):
        (z,) = ctx.saved_tensors
        scaled = z * grad
        length = (scaled.real**2 + scaled.imag**2).sqrt()  # the fault
        return z / z.abs() * grad.sign() * length / z.abs()


def renorm(z):
    """Only each row's largest entry gets a gradient through the norm, so the rest get zeros."""
    return z / Modulus.apply(z).amax(1, keepdim=True)


class MaxPool(Function):
    """Windows overlap, and threads add their gradients in whatever order they arrive."""

    @staticmethod
    def forward(ctx, x, is_atomic):
        y, winners = torch.nn.functional.max_pool1d(x[None], 9, 1, return_indices=True)
        ctx.winners, ctx.size, ctx.is_atomic = winners[0].numpy(), len(x), is_atomic
        return y[0]

    @staticmethod
    def backward(ctx, grad):
        total = np.zeros(ctx.size)
        threads = device_state.permutation(len(grad))
        for wave in np.array_split(threads, 4):
            if ctx.is_atomic:
                np.add.at(total, ctx.winners[wave], grad.numpy()[wave])
            else:  # the threads of a wave all read the old sum, and the last write wins
                total[ctx.winners[wave]] += grad.numpy()[wave]
        return torch.from_numpy(total), None


class Mv(Function):
    """The matrix library has no float64, so the forward goes through float32."""

    @staticmethod
    def forward(ctx, matrix, vector):
        ctx.save_for_backward(matrix, vector)
        product = matrix.numpy(force=True).astype("f4") @ vector.numpy(force=True).astype("f4")
        return torch.from_numpy(product).double()

    @staticmethod
    def backward(ctx, grad):
        matrix, vector = ctx.saved_tensors
        return grad.outer(vector), grad @ matrix


def group_norm(x):
    """One group. A maximum guards against overflow, and an empty tensor has none."""
    x = x / x.abs().max()
    return (x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True)


def conj_physical_(z):
    """It calls a kernel that was never written for complex numbers."""
    return z.mul_(torch.sign(z).reciprocal().square())


def variable(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def show(title, function, *args, order=1):
    def as_torch_tests_it(*args):
        torch.manual_seed(0)
        return function(*(each.clone() for each in args))

    check = torch.autograd.gradcheck if order == 1 else torch.autograd.gradgradcheck
    try:
        check(as_torch_tests_it, args, fast_mode=True)
        said = "passes"
    except (RuntimeError, ValueError) as failure:
        said = str(failure).splitlines()[0].split(", i.e.")[0].split(". ")[0].rstrip(",")
    print(f"-- {title}\n{check.__name__}: {said}")
    try:
        print(closecall.judge_gradients(function, args, modes=("reverse",) * order))
    except closecall.InputError as refusal:
        print("closecall.InputError:", refusal)
    print()


torch.manual_seed(0)
show("rrelu that loses its noise", RRelu.apply, variable(20))
show("bernoulli that ignores the seed", bernoulli, variable(20).sigmoid())
show("complex infinity norm", infinity_norm, variable(6, dtype=torch.complex128))
show("complex renorm, second order", renorm, variable(3, 4, dtype=torch.complex128), order=2)
show("max pool with atomic adds", lambda x: MaxPool.apply(x, True).tanh(), variable(200))
show("max pool with plain adds", lambda x: MaxPool.apply(x, False).tanh(), variable(200))
show("float64 mv through float32", Mv.apply, variable(5, 8), variable(8))
show("group norm of an empty tensor", group_norm, variable(1, 0, 1))
show("sparse output", torch.Tensor.to_sparse, variable(3, 3))
show("a missing kernel", conj_physical_, variable(4, dtype=torch.complex128))
