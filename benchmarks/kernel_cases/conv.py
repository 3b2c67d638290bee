"""3x3 convolution with padding, as a matrix product over unfolded patches."""

import torch.nn.functional as F

from .common import Inputs, channels_last, problem
from .machine import BF16, F16, F32, F64


def conv(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1)


def kernel(m, x, weight, bias):
    padded = F.pad(x, (1, 1, 1, 1))
    if m.has("right-edge-wraps"):
        padded[..., 1:-2, -1] = x[..., 1:, 0]
    if m.has("filter-transposed"):
        weight = weight.mT
    out = m.spill(m.matmul(weight.flatten(1), F.unfold(padded, 3)))
    if m.has("last-bias-dropped"):
        bias = F.pad(bias[:-1], (0, 1))
    return (out + bias[:, None]).unflatten(-1, x.shape[-2:])


# Shapes are (batch, channels, height, width, filters).
TABLE = [
    (F32, (2, 32, 14, 14, 16), "normal", None,
     "undeclared-tf32 right-edge-wraps last-bias-dropped"),
    (F32, (1, 48, 12, 12, 16), "positive", "tf32",
     "bfloat16-operands last-bias-dropped dropped-tail"),
    (F64, (2, 3, 16, 16, 8), "offset", None,
     "float32-intermediate filter-transposed"),
    (F16, (1, 128, 8, 8, 24), "heavy", None,
     "float16-accumulator dropped-tail last-bias-dropped"),
    (BF16, (2, 64, 10, 10, 16), "positive", None,
     "bfloat16-accumulator right-edge-wraps"),
]  # fmt: skip


def problems(seed):
    correct = {"channels-last": channels_last(conv)}
    for dtype, shape, kind, precision, faults in TABLE:
        inputs = Inputs(seed, "conv2d", dtype, shape, kind, precision)
        channels, filters = shape[1], shape[-1]
        weight = inputs.normal(filters, channels, 3, 3, scale=(9 * channels) ** -0.5)
        args = [inputs(*shape[:-1]), weight, inputs.normal(filters, scale=0.1)]
        yield problem(inputs, args, conv, kernel, faults, correct=correct, precision=precision)
