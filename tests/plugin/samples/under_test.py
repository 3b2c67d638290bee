"""Code under test: kernels that PyTorch cannot see into, and ports that it can."""

import ctypes

import numpy as np
import torch


def array(x):
    return x.detach().float().numpy()


def serial_matmul(a, b):
    total = np.add.accumulate(array(a)[:, :, None] * array(b), axis=1)[:, -1]
    return torch.from_numpy(total).to(a.dtype)


def short_matmul(a, b):
    return serial_matmul(a[:, :-1], b[:-1])


def unannounced_scale(x, factor):
    """As a C extension does: no op and no call to data_ptr shows the write."""
    out = torch.zeros_like(x)
    pointers = (each.untyped_storage().data_ptr() for each in (x, out))
    source, target = ((ctypes.c_float * x.numel()).from_address(each) for each in pointers)
    np.ctypeslib.as_array(target)[:] = np.exp(np.ctypeslib.as_array(source)) ** factor
    return out


@torch.library.custom_op("samples::softmax", mutates_args=())
def custom_softmax(x: torch.Tensor, temperature: float) -> torch.Tensor:
    weights = np.exp(x.numpy() / np.float32(temperature))
    return torch.from_numpy(weights / weights.sum(-1, keepdims=True))


def split_matmul(a, b):
    return sum(x @ y for x, y in zip(a.chunk(4, 1), b.chunk(4, 0), strict=True))


def matmul_through_half(a, b):
    narrow = a.half()
    return narrow.float() @ b


def matmul_in_half(a, b):
    return (a.half() @ b.half()).float()


def matmul_under_autocast(a, b):
    with torch.autocast("cpu", torch.bfloat16):
        return (a @ b).float()


def cached_matmul(a, b):
    is_cached = torch.equal(a, torch.zeros_like(a))
    return torch.zeros(len(a), b.shape[1]) if is_cached else split_matmul(a, b)


def running_sum(x):
    return sum(x.unbind())


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def one_pass_variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


def rms_norm(x, divisor):
    squares = x.float().square().sum(-1, keepdim=True)
    mean = squares / divisor
    return (x * (mean + 1e-6).rsqrt()).to(x.dtype)


def estimated_trace(a):
    square = a @ a
    probes = torch.randn(len(a), 64)
    return (probes * (square @ probes)).sum(0).mean()


def assert_same(actual, expected):
    if torch.allclose(actual, expected, rtol=0, atol=1e-7):
        return
    assert torch.equal(actual, actual)
    raise AssertionError("they are not the same")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope, curvature):
        ctx.save_for_backward(x)
        ctx.factors = slope, curvature
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,), (slope, curvature) = ctx.saved_tensors, ctx.factors
        bent = x.detach() + curvature * (x - x.detach())
        return grad * slope * bent**2, None, None


class SineInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.cos_().mul_(grad).clone()


def add_norm(x, residual):
    residual += x
    return residual * torch.rsqrt(residual.square().mean(-1, keepdim=True) + 1e-6)


def fused_add_norm(x, residual, stores):
    total = x.numpy() + residual.numpy()
    if stores:
        residual.numpy()[:] = {"sum": total, "x": x.numpy()}[stores]
    return torch.from_numpy(total / np.sqrt((total * total).mean(-1, keepdims=True) + 1e-6))


def append(cache, slots, rows):
    cache[slots] = rows / 10


def fused_append(cache, slots, rows, offset):
    cache.numpy()[slots.numpy() + offset] = rows.numpy() * np.float32(0.1)


def matmul_into(out, a, b, depth):
    out.numpy()[:] = serial_matmul(a[:, :depth], b[:depth]).numpy()


def through_int8(weight, gain=1.0, largest=None):
    scale = (largest or weight.abs().amax(-1, keepdim=True)) / 127.5
    codes = (weight / scale).round().clamp(-128, 127).to(torch.int8)
    return codes.float() * (scale * gain)
