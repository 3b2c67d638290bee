"""Online softmax, and cross entropy fused with its gradient."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug, loss

INVERSE_TEMPERATURE = 1.25
SMOOTHING, Z_LOSS, IGNORED = 0.1, 1e-4, -100


@triton.jit
def softmax_exp(x, FAULT: tl.constexpr):
    if FAULT == "short_log2e":
        y = tl.exp2(x * 1.4423828125)
    elif FAULT == "cubic_exp":
        t = tl.maximum(x * 1.4426950408889634, -126.0)
        f = t - tl.floor(t)
        y = tl.exp2(tl.floor(t)) * (1 + f * (0.69583356 + f * (0.22606716 + f * 0.07802452)))
    else:
        y = tl.exp(x)
    return y


@triton.jit
def softmax_kernel(X, Y, stride, n, scale, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row = tl.program_id(0)
    X += row * (n if FAULT == "row_stride" else stride)
    fill = 0.0 if FAULT == "zero_fill" else -float("inf")
    top, total = -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + cols, cols < n, fill) * scale
        new_top = tl.maximum(top, tl.max(x))
        if FAULT != "stale_sum":
            total *= softmax_exp(top - new_top, FAULT)
        total += tl.sum(softmax_exp(x - new_top, FAULT))
        top = new_top
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + cols, cols < n, fill)
        shifted = (x - top) * scale if FAULT == "max_scaled_twice" else x * scale - top
        tl.store(Y + row * n + cols, softmax_exp(shifted, FAULT) / total, cols < n)


def softmax(fault, x):
    y = torch.zeros(x.shape)
    softmax_kernel[(len(x),)](x, y, x.stride(0), x.shape[1], INVERSE_TEMPERATURE, 128, fault)
    return y


SOFTMAX = Kernel(
    "softmax",
    lambda: ((2 * torch.randn(29, 320))[:, :300],),
    lambda x: torch.softmax(x * INVERSE_TEMPERATURE, -1),
    softmax,
    {
        "zero_fill": bug("Lanes past the row's end load 0 and join the sum.", "padding terms"),
        "stale_sum": bug("The running sum is not rescaled when the max rises.", "formula row"),
        "max_scaled_twice": bug("The second pass scales the max a second time.", "formula"),
        "row_stride": bug("The row length is used for the row stride of a slice.", "layout"),
        "short_log2e": loss(
            "The constant log2(e) is rounded to float16.", "approximate-math float16"
        ),
        "cubic_exp": loss("exp2 is a cubic polynomial, good to 1e-4.", "approximate-math"),
    },
)


@triton.jit
def cross_entropy_kernel(
    X, Target, Loss, n, count, smoothing, z_loss, BLOCK: tl.constexpr, FAULT: tl.constexpr
):
    """Overwrites the logits with their gradient."""
    row = tl.program_id(0)
    X += row * n
    lanes = tl.arange(0, BLOCK)
    target = tl.load(Target + row)
    if target < 0:
        if FAULT != "ignored_not_cleared":
            for start in range(0, n, BLOCK):
                tl.store(X + start + lanes, 0.0, start + lanes < n)
        return
    top, total, logit_sum = -float("inf"), 0.0, 0.0
    for start in range(0, n, BLOCK):
        inside = start + lanes < n
        x = tl.load(X + start + lanes, inside, -float("inf"))
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        logit_sum += tl.sum(tl.where(inside, x, 0.0))
        top = new_top
    lse = top + tl.log(total)
    share = smoothing / (n - 1 if FAULT == "smoothing_share" else n)
    value = lse - (1 - smoothing) * tl.load(X + target) - share * logit_sum
    tl.store(Loss + row, (value + z_loss * lse * lse) / count)
    for start in range(0, n, BLOCK):
        cols = start + lanes
        grad = tl.exp(tl.load(X + cols, cols < n, 0.0) - top) / total
        if FAULT != "no_z_gradient":
            grad *= 1 + 2 * z_loss * lse
        hit = (lanes if FAULT == "local_target" else cols) == target
        tl.store(X + cols, (grad - share - tl.where(hit, 1 - smoothing, 0.0)) / count, cols < n)


def cross_entropy(fault, x, target):
    grad, losses = x.clone(), torch.zeros(len(x))
    count = len(x) if fault == "counts_ignored" else int((target != IGNORED).sum())
    cross_entropy_kernel[(len(x),)](
        grad, target, losses, x.shape[1], count, SMOOTHING, Z_LOSS, 128, fault
    )
    return losses.sum(), grad


def cross_entropy_inputs():
    target = torch.randint(333, (26,))
    target[[3, 4, 17]] = IGNORED
    return 2 * torch.randn(26, 333), target


def cross_entropy_reference(x, target):
    x, kept = x.detach().requires_grad_(), target != IGNORED
    value = F.cross_entropy(x, target, label_smoothing=SMOOTHING)
    value = value + Z_LOSS * (x.logsumexp(-1).square() * kept).sum() / kept.sum()
    return value.detach(), torch.autograd.grad(value, x)[0]


CROSS_ENTROPY = Kernel(
    "cross_entropy",
    cross_entropy_inputs,
    cross_entropy_reference,
    cross_entropy,
    {
        "ignored_not_cleared": bug("Ignored rows keep their logits as gradient.", "row formula"),
        "smoothing_share": bug(
            "The smoothing mass is divided by V - 1 instead of V.", "formula offset"
        ),
        "no_z_gradient": bug("The gradient lacks the z-loss term.", "formula terms"),
        "local_target": bug(
            "The target is compared with the lane, and not the column.", "index element"
        ),
        "counts_ignored": bug("The mean's divisor counts ignored rows.", "scale padding formula"),
    },
)

KERNELS = [SOFTMAX, CROSS_ENTROPY]
