"""Depthwise causal convolution, transposed convolution, and a convolution's weight gradient."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import dot

TAPS = 7


def depthwise(x, weight):
    return F.conv1d(F.pad(x, (TAPS - 1, 0)), weight, groups=len(weight))


def depthwise_kernel(m, x, weight):
    padded = F.pad(x, (TAPS - 1, 0), "replicate" if m.has("pads-with-first-value") else "constant")
    if m.has("taps-reversed"):
        weight = weight.flip(-1)
    return dot(m, m.operand(padded).unfold(-1, TAPS, 1), m.operand(weight))[..., 0]


def transposed(x, weight):
    return F.conv_transpose2d(x, weight, stride=2, padding=1)


def transposed_kernel(m, x, weight):
    """An ordinary convolution of the input with zeros between its values."""
    height, width = x.shape[-2:]
    spread = x.new_zeros(*x.shape[:2], 2 * height - 1, 2 * width - 1)
    spread[..., ::2, ::2] = x
    spread = F.pad(spread, (2, 2, 3, 1) if m.has("crop-off-by-one") else (2, 2, 2, 2))
    if not m.has("filter-not-flipped"):
        weight = weight.flip(-2, -1)
    out = m.matmul(weight.transpose(0, 1).flatten(1), F.unfold(spread, 4))
    return m.spill(out).unflatten(-1, (2 * height, 2 * width))


weight_gradient = gradients(lambda x, weight: F.conv2d(x, weight, stride=2, padding=1), (1,))


def weight_gradient_kernel(m, grad, x, weight):
    if m.has("last-image-dropped"):
        grad, x = grad[:-1], x[:-1]
    patches = F.unfold(x, 3, padding=1, stride=2).mT.flatten(0, 1)
    return m.spill(m.matmul(grad.transpose(0, 1).flatten(1), patches)).view_as(weight)


def depthwise_arguments(inputs, shape):
    return [inputs(*shape), inputs.normal(shape[1], 1, TAPS, scale=TAPS**-0.5)]


def transposed_arguments(inputs, shape):
    return [inputs(*shape), inputs.normal(shape[1], 8, 4, 4, scale=(4 * shape[1]) ** -0.5)]


def weight_gradient_arguments(inputs, shape):
    batch, channels, height, width = shape
    grad = inputs(batch, 16, height // 2, width // 2)
    return [grad, inputs(*shape), torch.zeros(16, channels, 3, 3, dtype=inputs.dtype)]


OPS = {
    "depthwise_conv1d": (depthwise_arguments, depthwise, depthwise_kernel),
    "conv_transpose2d": (transposed_arguments, transposed, transposed_kernel),
    "conv2d_weight_grad": (weight_gradient_arguments, weight_gradient, weight_gradient_kernel),
}

TABLE = [
    ("depthwise_conv1d", F32, (2, 24, 100), "heavy", None,
     "pads-with-first-value bfloat16-operands"),
    ("depthwise_conv1d", BF16, (2, 24, 100), "normal", None,
     "taps-reversed pads-with-first-value"),
    ("conv_transpose2d", F32, (1, 16, 10, 10), "normal", None,
     "undeclared-tf32 filter-not-flipped"),
    ("conv_transpose2d", F64, (1, 8, 10, 10), "positive", None,
     "float32-accumulator crop-off-by-one"),
    ("conv2d_weight_grad", F32, (4, 8, 18, 18), "normal", "tf32",
     "bfloat16-operands dropped-tail"),
    ("conv2d_weight_grad", F16, (8, 8, 24, 24), "normal", None,
     "float16-accumulator last-image-dropped"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, precision, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind, precision)
        arguments, reference, kernel = OPS[op]
        args = arguments(inputs, shape)
        # PyTorch's CPU kernel adds each image's share into the float16 gradient.
        lossy = {"torch": reference} if (op, dtype) == ("conv2d_weight_grad", F16) else {}
        yield problem(inputs, args, reference, kernel, faults, lossy=lossy, precision=precision)
