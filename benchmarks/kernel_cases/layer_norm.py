"""Layer norm, forward and backward."""

import torch.nn.functional as F

from .common import Inputs, gradients, problem, with_threads
from .machine import BF16, F16, F32, F64, HALVES

EPS = 1e-5


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def normalise(m, x):
    """Give the rows with mean 0 and variance 1, and the factor that scaled them."""
    mean, variance = m.moments(x)
    if m.has("n-minus-1-for-n"):
        variance = variance * (x.shape[-1] / (x.shape[-1] - 1))
    if m.has("eps-outside-sqrt"):
        scale = 1 / (variance.sqrt() + EPS)
    else:
        scale = m.rsqrt(m.store(variance) + (1e-12 if m.has("wrong-eps") else EPS))
    scale = m.store(scale)
    return m.spill(m.store(x - mean) * scale), scale


def forward_kernel(m, x, weight, bias):
    return m.store(normalise(m, x)[0] * weight) + bias


def input_gradient(m, grad, normed, scale):
    along = m.store(normed * m.store(m.mean(m.store(grad * normed))))
    centred = grad if m.has("missing-mean-term") else m.store(grad - m.store(m.mean(grad)))
    return m.store(centred - along) * scale


def backward_kernel(m, grad, x, weight, bias):
    normed, scale = normalise(m, x)
    grad_x = input_gradient(m, m.store(grad * weight), normed, scale)
    if m.has("last-row-left-out"):
        grad, normed = grad[:-1], normed[:-1]
    return grad_x, m.sum(m.store(grad * normed), 0)[0], m.sum(grad, 0)[0]


FORWARD = [
    (F32, (48, 1024), "offset", "n-minus-1-for-n float16-intermediate dropped-tail"),
    (F32, (128, 64), "rows", "wrong-eps eps-outside-sqrt bfloat16-intermediate"),
    (F16, (64, 256), "tiny", "wrong-eps n-minus-1-for-n one-wrong-element"),
    (BF16, (32, 4096), "offset", "bfloat16-accumulator last-row-unwritten"),
]
BACKWARD = [
    (F32, (256, 200), "normal",
     "missing-mean-term last-row-left-out float16-intermediate"),
    (F64, (64, 96), "offset",
     "float32-intermediate n-minus-1-for-n"),
    (BF16, (1024, 96), "normal",
     "missing-mean-term last-row-left-out bfloat16-accumulator"),
]  # fmt: skip


def problems(seed):
    for dtype, shape, kind, faults in FORWARD:
        inputs = Inputs(seed, "layer_norm", dtype, shape, kind)
        args = [inputs(*shape), inputs.gain(shape[-1]), inputs.normal(shape[-1])]
        yield problem(inputs, args, layer_norm, forward_kernel, faults)
    backward = gradients(layer_norm, (0, 1, 2))
    for dtype, shape, kind, faults in BACKWARD:
        inputs = Inputs(seed, "layer_norm_backward", dtype, shape, kind)
        args = [inputs.normal(*shape), inputs(*shape)]
        args += [inputs.gain(shape[-1]), inputs.normal(shape[-1])]
        if dtype in HALVES:
            # PyTorch's CPU kernel adds up the weight and bias gradients in the dtype.
            real = {"lossy": {"torch": backward}}
        else:
            real = {"correct": {"threads": with_threads(2, backward)}}
        yield problem(inputs, args, backward, backward_kernel, faults, **real)
