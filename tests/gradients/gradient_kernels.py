"""Small builders of kernels with a chosen backward."""

import numpy as np
import torch


def variable(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def tampered(x, change):
    """The identity, whose backward passes the gradient through `change`."""

    class Tampered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return change(grad)

    return Tampered.apply(x)


def opaque(forward, backward):
    """A kernel in NumPy, which no recording can see into: forward(x) and backward(x, grad)."""

    def run(function, *tensors):
        arrays = [(t.float() if t.itemsize == 2 else t).numpy(force=True) for t in tensors]
        return torch.tensor(np.asarray(function(*arrays))).to(tensors[0].dtype)

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return run(forward, x)

        @staticmethod
        def backward(ctx, grad):
            return run(backward, *ctx.saved_tensors, grad)

    return Opaque.apply


def outcome(verdict):
    assert len(str(verdict).splitlines()) <= 10
    return verdict.kind, verdict.cause
