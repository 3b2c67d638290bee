"""Everything that is a matrix product with trimmings."""

import math

import torch
from torch import Tensor

from ..primitives import inject_error
from .registry import register_decomposition

# The RMS relative error of one rounding, in u, averaged over a binade and rounded up.
STEP_ERROR = 0.45


def add_bias(product: Tensor, bias: Tensor, terms: int) -> Tensor:
    """The accumulator may start from the bias, which then takes part in every rounding."""
    if product.is_floating_point() or product.is_complex():
        product = inject_error(product, bias, STEP_ERROR * math.sqrt(terms))
    return product + bias


def _finish(product: Tensor, x: Tensor, beta: float, alpha: float, terms: int) -> Tensor:
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # x is not read, so its NaNs do not spread
        return product
    return add_bias(product, x if beta == 1 else x * beta, terms)


@register_decomposition("addmm")
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Tensor:
    return _finish(torch.mm(mat1, mat2), x, beta, alpha, mat1.shape[-1])


@register_decomposition("baddbmm")
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    return _finish(torch.bmm(batch1, batch2), x, beta, alpha, batch1.shape[-1])


@register_decomposition("addbmm")
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    return addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta, alpha)


@register_decomposition("mv")
def mv(x: Tensor, vec: Tensor) -> Tensor:
    return torch.mm(x, vec[:, None])[:, 0]


@register_decomposition("addmv")
def addmv(x: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> Tensor:
    return _finish(mv(mat, vec), x, beta, alpha, len(vec))


@register_decomposition("dot")
def dot(x: Tensor, tensor: Tensor) -> Tensor:
    return mv(x[None], tensor)[0]


@register_decomposition("vdot")
def vdot(x: Tensor, other: Tensor) -> Tensor:
    return dot(x.conj(), other)


@register_decomposition("mm", "bmm", "_int_mm")
def product_into_another_dtype(op: str, x: Tensor, mat2: Tensor) -> Tensor:
    return x.int() @ mat2.int() if op == "_int_mm" else x @ mat2


@register_decomposition("_scaled_mm")
def scaled_mm(
    x: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> Tensor:
    product = torch.mm(x, mat2) * scale_a * scale_b
    return product if bias is None else product + bias


@register_decomposition("_trilinear")
def trilinear(
    i1: Tensor,
    i2: Tensor,
    i3: Tensor,
    expand1: list[int],
    expand2: list[int],
    expand3: list[int],
    sumdim: list[int],
) -> Tensor:
    def spread(tensor: Tensor, dims: list[int]) -> Tensor:
        for dim in sorted(dims):
            tensor = tensor.unsqueeze(dim)
        return tensor

    first, second, third = spread(i1, expand1), spread(i2, expand2), spread(i3, expand3)
    letters = "abcdefgh"[: first.ndim]
    kept = "".join(letter for dim, letter in enumerate(letters) if dim not in sumdim)
    return torch.einsum(f"{letters},{letters},{letters}->{kept}", first, second, third)
