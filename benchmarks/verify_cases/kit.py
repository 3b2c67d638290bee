"""How a kernel is listed, and how raw kernels treat memory, in PyTorch."""

import math
from types import SimpleNamespace

import torch

CASES = []


def case(reference, example, witness=None, stateful=False):
    """`example` and `witness` make arguments. A kernel with a witness is wrong at that input, or
    if `stateful`, after other calls.
    """

    def listed(kernel):
        name = f"{kernel.__module__.rpartition('.')[2]}/{kernel.__name__}"
        given = {"example": example, "witness": witness, "stateful": stateful}
        CASES.append(SimpleNamespace(name=name, kernel=kernel, reference=reference, **given))
        return kernel

    return listed


def normal(*shapes, dtype=torch.float32, scale=1.0, shift=0.0, grad=False):
    def draw(shape):
        return torch.randn(shape).mul(scale).add(shift).to(dtype).requires_grad_(grad)

    return lambda: tuple(map(draw, shapes))


def uniform(*shapes):
    return lambda: tuple(map(torch.rand, shapes))


def as_if_dense(x):
    """From its data pointer, in row-major order."""
    return x.as_strided(x.shape, [math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim)])


def padded(x, block, value=0.0):
    """With the masked lanes of its last tile."""
    return torch.cat([x, x.new_full((*x.shape[:-1], -x.shape[-1] % block), value)], -1)


def custom(forward, backward):
    """`backward` gets the incoming gradient, and then the inputs."""

    def run(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    def pull(ctx, grad):
        return backward(grad, *ctx.saved_tensors)

    methods = {"forward": staticmethod(run), "backward": staticmethod(pull)}
    return type("Custom", (torch.autograd.Function,), methods).apply
