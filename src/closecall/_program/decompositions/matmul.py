"""Everything that is a matmul with trimmings. A convolution is one over patches."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..primitives import inject_error
from ..tensors import is_float
from .registry import register_decomposition

# Derived: the RMS relative error of one rounding, in u, averaged over a binade and rounded up.
STEP_ERROR = 0.45
Sizes = Sequence[int]


def add_bias(product: Tensor, bias: Tensor, terms: int) -> Tensor:
    """The accumulator may start from the bias, which then takes part in every rounding."""
    if is_float(product):
        product = inject_error(product, bias, STEP_ERROR * math.sqrt(terms))
    return product + bias


def with_addend(product: Tensor, x: Tensor, beta: float, alpha: float, terms: int) -> Tensor:
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # x is not read, so its NaNs do not spread
        return product
    return add_bias(product, x if beta == 1 else x * beta, terms)


@register_decomposition("addmm")
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Tensor:
    return with_addend(torch.mm(mat1, mat2), x, beta, alpha, mat1.shape[-1])


@register_decomposition("baddbmm")
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    return with_addend(torch.bmm(batch1, batch2), x, beta, alpha, batch1.shape[-1])


@register_decomposition("addbmm")
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    return addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta, alpha)


@register_decomposition("mv")
def mv(x: Tensor, vec: Tensor) -> Tensor:
    return torch.mm(x, vec[:, None])[:, 0]


@register_decomposition("addmv")
def addmv(x: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> Tensor:
    return with_addend(mv(mat, vec), x, beta, alpha, len(vec))


@register_decomposition("dot")
def dot(x: Tensor, tensor: Tensor) -> Tensor:
    return mv(x[None], tensor)[0]


@register_decomposition("vdot")
def vdot(x: Tensor, other: Tensor) -> Tensor:
    return dot(x.conj(), other)


@register_decomposition("mm", "bmm", "_int_mm")
def product_into_another_dtype(op: str, x: Tensor, mat2: Tensor) -> Tensor:
    return x.int() @ mat2.int() if op == "_int_mm" else x @ mat2


@register_decomposition("_trilinear", ignores="unroll_dim")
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


def _per_dim(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * rank if len(sizes) == 1 else list(sizes)


def _pad(x: Tensor, before: Sizes, after: Sizes) -> Tensor:
    amounts = [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]
    return F.pad(x, amounts) if any(amounts) else x


def _patches(x: Tensor, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """(batch, channels, *space) to (batch, channels, *positions, *kernel)."""
    for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        x = x.unfold(2 + dim, (size - 1) * gap + 1, step)[..., ::gap]
    return x


def _as_rows(patches: Tensor, groups: int) -> Tensor:
    """Patches as (groups, batch * positions, channels * kernel)."""
    rank = (patches.ndim - 2) // 2
    grouped = torch.unflatten(patches, 1, (groups, patches.shape[1] // groups))
    rows = grouped.movedim(2, 2 + rank).transpose(0, 1)
    return rows.flatten(2 + rank).flatten(1, 1 + rank)


def _correlate(x: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int) -> Tensor:
    patches = _patches(x, weight.shape[2:], stride, dilation)
    filters = weight.flatten(1).unflatten(0, (groups, len(weight) // groups))
    product = torch.bmm(_as_rows(patches, groups), filters.mT)
    product = torch.unflatten(product, 1, (len(x), *patches.shape[2 : x.ndim]))
    return product.transpose(0, 1).movedim(-1, 2).flatten(1, 2)


def _transposed(
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    space: Sizes,
) -> Tensor:
    """Spread the input out with zeros, and correlate it with the mirrored filters."""
    for dim, step in enumerate(stride, 2):
        if step > 1:
            x = F.pad(x.unsqueeze(-1), (0, step - 1)).movedim(-1, dim + 1).flatten(dim, dim + 1)
    reach = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    before = [r - p for r, p in zip(reach, padding, strict=True)]
    after = [n + p - have for n, p, have in zip(space, padding, x.shape[2:], strict=True)]
    x = _pad(x, [max(n, 0) for n in before], [max(n, 0) for n in after])
    x = _pad(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    mirrored = weight.flip(list(range(2, weight.ndim)))
    mirrored = mirrored.unflatten(0, (groups, len(weight) // groups)).transpose(1, 2).flatten(0, 1)
    return _correlate(x, mirrored, [1] * len(stride), dilation, groups)


def _filter_gradient(
    grad: Tensor, padded: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    patches = _patches(padded, weight.shape[2:], stride, dilation)
    for dim, count in enumerate(grad.shape[2:], 2):  # output_padding can add positions
        patches = patches.narrow(dim, 0, count)
    columns = grad.transpose(0, 1).flatten(1).unflatten(0, (groups, grad.shape[1] // groups))
    return torch.bmm(columns, _as_rows(patches, groups)).reshape(weight.shape)


@register_decomposition(*ops.PLAIN_CONVOLUTIONS)
def convolution(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    transposed: bool = False,
    output_padding: Sizes = (0,),
) -> Tensor:
    rank = x.ndim - 2
    stride, padding, dilation = (_per_dim(sizes, rank) for sizes in (stride, padding, dilation))
    if transposed or op.endswith("transpose"):
        extra = _per_dim(output_padding, rank)
        space = [
            (n - 1) * stride[i] - 2 * padding[i] + dilation[i] * (k - 1) + extra[i] + 1
            for i, (n, k) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True))
        ]
        out = _transposed(x, weight, stride, padding, dilation, groups, space)
    else:
        out = _correlate(_pad(x, padding, padding), weight, stride, dilation, groups)
    if bias is None:
        return out
    terms = x.shape[1] // groups * math.prod(weight.shape[2:])
    return add_bias(out, bias.reshape(-1, *[1] * rank), terms)


@register_decomposition(*ops.RECTIFIED_CONVOLUTIONS)
def rectified_convolution(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    z: Tensor | None = None,
    alpha: float | None = None,
) -> Tensor:
    out = convolution(
        op, x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    return (out if z is None else out.add(z, alpha=1 if alpha is None else alpha)).relu()


@register_decomposition(*ops.CONVOLUTION_BACKWARD, ignores="bias_sizes output_padding")
def convolution_backward(
    op: str,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    transposed: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    rank = x.ndim - 2
    stride, padding, dilation = (_per_dim(sizes, rank) for sizes in (stride, padding, dilation))
    if transposed or "transpose" in op:
        padded = _pad(grad, padding, padding)
        grad_x = _correlate(padded, weight, stride, dilation, groups)
        grad_x = grad_x[tuple(map(slice, x.shape))]
        grad_weight = _filter_gradient(x, padded, weight, stride, dilation, groups)
    else:
        padded = _pad(x, padding, padding)
        grad_x = _transposed(grad, weight, stride, padding, dilation, groups, x.shape[2:])
        grad_weight = _filter_gradient(grad, padded, weight, stride, dilation, groups)
    return grad_x, grad_weight, grad.sum([0, *range(2, x.ndim)])
