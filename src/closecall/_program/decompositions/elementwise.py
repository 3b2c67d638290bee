"""Activations and other pointwise ops of several steps."""

import math
from typing import Any

import torch
from torch import Tensor

from .registry import register_decomposition

# Cited: the cubic term of GELU's tanh form (Hendrycks and Gimpel, arXiv 1606.08415).
GELU_CUBIC = 0.044715


@register_decomposition("copy")
def copy(x: Tensor, src: Tensor) -> Tensor:
    return src.to(x.dtype).expand(x.shape)


@register_decomposition("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return (1 + torch.exp(-x.to(torch.promote_types(x.dtype, torch.float64)))).reciprocal()


@register_decomposition("silu")
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


@register_decomposition("gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        gate = torch.tanh(math.sqrt(2 / math.pi) * (x + GELU_CUBIC * x**3))
    else:
        gate = torch.erf(x * math.sqrt(0.5))
    return x * (1 + gate) * 0.5


@register_decomposition("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """The definition has exp(x) - 1, and kernels are free to compute just that."""
    return torch.where(x > 0, x * scale, (torch.exp(x * input_scale) - 1) * (alpha * scale))


@register_decomposition("celu")
def celu(x: Tensor, alpha: float) -> Tensor:
    return elu(x, alpha, 1.0, 1 / alpha)


@register_decomposition("rrelu_with_noise", ignores="noise generator")
def rrelu_in_evaluation(x: Tensor, lower: float, upper: float) -> Tensor:
    return torch.where(x > 0, x, x * ((lower + upper) / 2))


@register_decomposition("addcmul")
def addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: float) -> Tensor:
    return x + value * tensor1 * tensor2


@register_decomposition("addcdiv")
def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: float) -> Tensor:
    return x + value * tensor1 / tensor2


@register_decomposition("lerp")
def lerp(x: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return x + weight * (end - x)


@register_decomposition("add", "sub", "rsub")
def scaled_sum(op: str, x: Tensor, other: Tensor, alpha: float) -> Tensor:
    """`alpha` hides a product, whose rounding the sum can then magnify."""
    x, other = (other, x) if op == "rsub" else (x, other)
    other = other if alpha == 1 else other * alpha
    return x + other if op == "add" else -other + x


@register_decomposition("div", "floor_divide")
def rounded_quotient(x: Tensor, other: Tensor, rounding_mode: str | None = "floor") -> Tensor:
    quotient = x / other
    return quotient.floor() if rounding_mode == "floor" else quotient.trunc()


@register_decomposition(
    *(name for name in dir(torch) if name.startswith("_foreach_") and name[-1] != "_")
)
def each_tensor(op: str, arguments: Any) -> list[Tensor]:
    args, kwargs = arguments
    function = getattr(torch.ops.aten, op.removeprefix("_foreach_"))

    def pick(item: Any, index: int) -> Any:
        return item[index] if isinstance(item, list | tuple) else item

    count = next(len(item) for item in args if isinstance(item, list | tuple))
    if op in ("_foreach_addcmul", "_foreach_addcdiv") and len(args) == 4:
        args, kwargs = args[:3], {"value": args[3]}
    return [
        function(*(pick(a, i) for a in args), **{k: pick(v, i) for k, v in kwargs.items()})
        for i in range(count)
    ]
