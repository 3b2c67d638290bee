"""The backward of SwiGLU, and a causal depthwise convolution with SiLU."""

import torch.nn.functional as F
from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32, F64
from more_kernel_cases.parts import dot, sigmoid

TAPS = 4


def swiglu(gate, up):
    return F.silu(gate) * up


def swiglu_backward_kernel(m, grad, gate, up):
    share = m.spill(sigmoid(m, gate))
    silu = m.store(gate * share)
    slope = share if m.has("missing-term") else m.store(share + m.store(silu * m.store(1 - share)))
    return m.store(grad * up) * slope, grad * (share if m.has("sigmoid-for-silu") else silu)


def causal_conv(x, weight, bias):
    y = F.conv1d(x, weight[:, None], bias, padding=TAPS - 1, groups=len(weight))
    return F.silu(y[..., : x.shape[-1]])


def causal_conv_kernel(m, x, weight, bias):
    mode = "replicate" if m.has("edge-repeated") else "constant"
    windows = F.pad(x, (TAPS - 1, 0), mode).unfold(-1, TAPS, 1).clone()
    if m.has("state-lost-between-blocks"):
        windows[..., 64::64, :-1] = 0
    taps = weight.flip(-1) if m.has("taps-reversed") else weight
    y = m.spill(dot(m, windows, taps[:, None])[..., 0] + bias[:, None])
    return y * sigmoid(m, y)


SWIGLU = [
    (F32, (32, 300), "wide", "missing-term float16-intermediate one-wrong-element"),
    (F64, (16, 100), "normal", "float32-intermediate float32-constant"),
    (BF16, (32, 512), "normal", "missing-term sigmoid-for-silu last-column-unwritten"),
    (F16, (32, 512), "heavy", "bfloat16-intermediate"),
]
CONV = [
    (F32, (2, 24, 200), "normal", "edge-repeated bfloat16-intermediate taps-reversed"),
    (BF16, (2, 32, 260), "normal", "state-lost-between-blocks edge-repeated"),
    (F16, (2, 32, 130), "heavy", "state-lost-between-blocks bfloat16-intermediate"),
]


def problems(seed):
    for dtype, shape, kind, faults in SWIGLU:
        inputs = Inputs(seed, "swiglu_backward", dtype, shape, kind)
        args = [inputs.normal(*shape), inputs(*shape), inputs.normal(*shape)]
        yield problem(inputs, args, gradients(swiglu, (0, 1)), swiglu_backward_kernel, faults)
    for dtype, shape, kind, faults in CONV:
        inputs = Inputs(seed, "causal_conv", dtype, shape, kind)
        args = [inputs(*shape), inputs.normal(shape[1], TAPS, scale=0.5), inputs.normal(shape[1])]
        yield problem(inputs, args, causal_conv, causal_conv_kernel, faults)
