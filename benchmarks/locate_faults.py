"""Single faults for benchmarks/locate.py. Each changes one submodule of a model, in place."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Fault(NamedTuple):
    kind: str
    what: str
    module: str
    plant: Callable[[nn.Module], object]


def setting(name, value):
    return lambda module: setattr(module, name, value)


def forward(function):
    return lambda module: setattr(module, "forward", partial(function, module))


def after(function):
    return lambda module: module.register_forward_hook(lambda _, args, y: function(y))


def before(function):
    return lambda module: module.register_forward_pre_hook(lambda _, args: function(args[0]))


def on_gradient(change):
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient)

    return Wrong.apply


def cut(x):
    """To TF32, by a NumPy kernel. bfloat16 fits in TF32, so that loses three bits instead."""
    bits = 10 if x.dtype == torch.float32 else 4
    words = x.detach().float().contiguous().numpy().view("int32") & -(1 << (23 - bits))
    return x + (torch.from_numpy(words.view("float32")).to(x.dtype) - x.detach())


def cut_linear(module, x):
    return cut(x) @ cut(module.weight) + module.bias


def cut_convolution(module, x):
    return module._conv_forward(cut(x), cut(module.weight), module.bias)


def narrow_sum(parts, dtype):
    """Half precision for float32 data; for bfloat16 data, bfloat16 in place of float32."""
    narrow, total = torch.float16 if dtype == torch.float32 else dtype, 0
    for part in parts:
        total = (total + part.float()).to(narrow)
    return total.to(dtype)


def narrow_linear(module, x):
    pairs = zip(x.float().split(8, -1), module.weight.float().split(8), strict=True)
    return narrow_sum((a @ b for a, b in pairs), x.dtype) + module.bias


def narrow_convolution(module, x):
    pairs = zip(x.float().split(4, 1), module.weight.float().split(4, 1), strict=True)
    return narrow_sum((module._conv_forward(a, b, None) for a, b in pairs), x.dtype)


def tile(index, factor):
    def spoil(y):
        y = y.clone()
        y[index] = y[index] * factor
        return y

    return spoil


def masked(build):
    def change(_, args, kwargs):
        steps = torch.arange(args[0].shape[1])
        return args, kwargs | {"attention_mask": build(steps[:, None] - steps)[None, None]}

    return lambda module: module.register_forward_pre_hook(change, with_kwargs=True)


def unbiased_norm(module, x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    normed = centred * (x.float().var(-1, keepdim=True) + module.eps).rsqrt()
    return (normed * module.weight + module.bias).to(x.dtype)


def shifted_padding(module, x):
    return F.conv2d(F.pad(x, (0, 2, 0, 2)), module.weight, stride=module.stride)


def scaled_weight_gradient(module, x):
    return module._conv_forward(x, on_gradient(lambda g: g * 1.05)(module.weight), None)


def gelu_with_other_slope(_, x):
    y = x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="tanh").detach() + (y - y.detach())


def relu_with_leaky_slope(_, x):
    y = F.leaky_relu(x, 0.05)
    return F.relu(x).detach() + (y - y.detach())


def tanh_gelu(cubic):
    return lambda _, x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + cubic * x**3)))


_ = slice(None)
CONSTANT, TWIN, ACCUMULATOR, OPERANDS = "constant", "activation", "accumulator", "operands"
TILE, MASK, BACKWARD = "tile", "mask or padding", "backward"


def _block(kind, what, name, plant):
    return Fault(kind, what, f"h.{name}", plant)


LANGUAGE = [
    _block(CONSTANT, "eps 1e-3", "0.ln_1", setting("eps", 1e-3)),
    _block(CONSTANT, "eps 1e-6", "0.ln_2", setting("eps", 1e-6)),
    _block(CONSTANT, "scale 1/sqrt(63)", "3.attn", setting("scaling", 63**-0.5)),
    _block(CONSTANT, "0.04 for 0.044715", "5.mlp.act", forward(tanh_gelu(0.04))),
    _block(CONSTANT, "variance over n - 1", "4.ln_2", forward(unbiased_norm)),
    _block(TWIN, "erf GELU", "2.mlp.act", forward(lambda _, x: F.gelu(x))),
    _block(TWIN, "sigmoid GELU", "4.mlp.act", forward(lambda _, x: x * (1.702 * x).sigmoid())),
    _block(TWIN, "SiLU", "0.mlp.act", forward(lambda _, x: F.silu(x))),
    _block(ACCUMULATOR, "16-bit sum", "1.mlp.c_proj", forward(narrow_linear)),
    _block(ACCUMULATOR, "16-bit sum", "5.attn.c_proj", forward(narrow_linear)),
    _block(OPERANDS, "TF32", "3.mlp.c_fc", forward(cut_linear)),
    _block(OPERANDS, "TF32", "5.attn.c_attn", forward(cut_linear)),
    _block(TILE, "4x32 zeros", "2.attn.c_attn", after(tile((_, slice(4, 8), slice(64, 96)), 0))),
    _block(TILE, "tail 5% high", "4.mlp.c_fc", after(tile((_, _, slice(-16, None)), 1.05))),
    _block(TILE, "last row doubled", "1.attn.c_proj", after(tile((_, -1), 2))),
    _block(MASK, "sees the next token", "1.attn", masked(lambda lag: lag >= -1)),
    _block(MASK, "window of 6", "5.attn", masked(lambda lag: (lag >= 0) & (lag < 6))),
    _block(BACKWARD, "gradient 2% high", "2.ln_2", before(on_gradient(lambda g: g * 1.02))),
    _block(BACKWARD, "a twin's slope", "3.mlp.act", forward(gelu_with_other_slope)),
    _block(BACKWARD, "last row lost", "0.mlp.c_fc", before(on_gradient(tile((_, -1), 0)))),
]


def _layer(kind, what, place, part, plant):
    stage, block, step = place
    return Fault(
        kind, what, f"resnet.encoder.stages.{stage}.layers.{block}.layer.{step}.{part}", plant
    )


_CONV, _NORM, _ACT = "convolution", "normalization", "activation"
IMAGES = [
    _layer(CONSTANT, "eps 1e-3", (0, 1, 0), _NORM, setting("eps", 1e-3)),
    _layer(CONSTANT, "eps 1e-4", (2, 3, 1), _NORM, setting("eps", 1e-4)),
    _layer(CONSTANT, "0.5% high", (3, 1, 2), _CONV, after(lambda y: y * 1.005)),
    Fault(CONSTANT, "logits 2% low", "classifier.1", after(lambda y: y * 0.98)),
    _layer(TWIN, "leaky ReLU", (1, 2, 0), _ACT, forward(lambda _, x: F.leaky_relu(x, 0.001))),
    _layer(TWIN, "softplus", (2, 0, 1), _ACT, forward(lambda _, x: F.softplus(x, beta=50))),
    _layer(TWIN, "GELU", (3, 2, 0), _ACT, forward(lambda _, x: F.gelu(x))),
    _layer(ACCUMULATOR, "16-bit sum", (2, 2, 0), _CONV, forward(narrow_convolution)),
    _layer(ACCUMULATOR, "16-bit sum", (1, 1, 1), _CONV, forward(narrow_convolution)),
    _layer(OPERANDS, "TF32", (0, 0, 1), _CONV, forward(cut_convolution)),
    _layer(OPERANDS, "TF32", (3, 0, 2), _CONV, forward(cut_convolution)),
    _layer(TILE, "8 channels of zeros", (1, 3, 2), _CONV, after(tile((_, slice(64, 72)), 0))),
    _layer(
        TILE,
        "corner 5% high",
        (0, 2, 1),
        _CONV,
        after(tile((..., slice(4, 8), slice(4, 8)), 1.05)),
    ),
    _layer(TILE, "last column doubled", (2, 5, 0), _NORM, after(tile((..., -1), 2))),
    _layer(MASK, "reflected padding", (1, 0, 1), _CONV, setting("padding_mode", "reflect")),
    _layer(MASK, "padding on one side", (2, 4, 1), _CONV, forward(shifted_padding)),
    Fault(
        MASK,
        "pool padded on one side",
        "resnet.embedder.pooler",
        forward(lambda _, x: F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2)),
    ),
    _layer(BACKWARD, "gradient 2% high", (1, 2, 1), _NORM, before(on_gradient(lambda g: g * 1.02))),
    _layer(BACKWARD, "a twin's slope", (0, 1, 1), _ACT, forward(relu_with_leaky_slope)),
    _layer(BACKWARD, "weight gradient 5% high", (2, 1, 2), _CONV, forward(scaled_weight_gradient)),
]
