"""Layer norm, its backward, and RMS norm fused with a residual."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug, loss, wide

EPS, RMS_EPS = 1e-5, 1e-8


@triton.jit
def layer_norm_kernel(X, W, B, Y, n, eps, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    mean, squares = 0.0, 0.0
    for start in range(0, n, BLOCK):  # Chan's merge of the chunks' moments
        inside = start + lanes < n
        size = tl.minimum(n - start, BLOCK)
        x = tl.load(X + row * n + start + lanes, inside, 0.0)
        chunk_mean = tl.sum(x) / size
        centred = x - chunk_mean
        if FAULT != "padded_variance":
            centred = tl.where(inside, centred, 0.0)
        delta = chunk_mean - mean
        squares += tl.sum(centred * centred)
        if FAULT != "no_merge_term":
            squares += delta * delta * start * size / (start + size)
        mean += delta * (0.5 if FAULT == "equal_chunks" and start > 0 else size / (start + size))
    if FAULT == "half_mean":
        mean = mean.to(tl.float16).to(tl.float32)
    rstd = tl.rsqrt(squares / n + eps)
    for start in range(0, n, BLOCK):
        cols = start + lanes
        x = tl.load(X + row * n + cols, cols < n)
        w = tl.load(W + (lanes if FAULT == "weight_not_advanced" else cols), cols < n)
        tl.store(Y + row * n + cols, (x - mean) * rstd * w + tl.load(B + cols, cols < n), cols < n)


def layer_norm(fault, x, w, b):
    y = torch.zeros_like(x)
    layer_norm_kernel[(len(x),)](x, w, b, y, x.shape[1], EPS, 128, fault)
    return y


LAYER_NORM = Kernel(
    "layer_norm",
    lambda: (torch.randn(33, 200) + 1.5, 1 + 0.2 * torch.randn(200), 0.3 * torch.randn(200)),
    lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    layer_norm,
    {
        "padded_variance": bug("Padding lanes add mean squared to the variance.", "padding terms"),
        "no_merge_term": bug("The variance omits the spread between chunks.", "formula terms"),
        "equal_chunks": bug("The short chunk weighs as much as the full one.", "formula padding"),
        "weight_not_advanced": bug(
            "The second chunk uses the first chunk's weights.", "index layout column tail block"
        ),
        "half_mean": loss("The mean passes through float16.", "float16"),
    },
)


@triton.jit
def layer_norm_backward_kernel(
    DY, X, Y, W, B, Mean, Rstd, DX, DW, DB, m, n,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    inside = cols < n
    w = tl.load(W + cols, inside, 1.0)
    dw, db = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    first = group * ROWS
    end = first + ROWS if FAULT == "clamped_rows" else tl.minimum(first + ROWS, m)
    for step in range(first, end):
        row = tl.minimum(step, m - 1)
        at = row * n + cols
        rstd = tl.load(Rstd + (first if FAULT == "hoisted_rstd" else row))
        if FAULT == "from_output":
            xhat = (tl.load(Y + at, inside, 0.0) - tl.load(B + cols, inside, 0.0)) / w
        else:
            xhat = (tl.load(X + at, inside, 0.0) - tl.load(Mean + row)) * rstd
        dy = tl.load(DY + at, inside, 0.0)
        along = tl.sum(xhat * (dy if FAULT == "unweighted_projection" else w * dy)) / n
        level = 0.0 if FAULT == "no_mean_term" else tl.sum(w * dy) / n
        tl.store(DX + at, (w * dy - xhat * along - level) * rstd, inside)
        dw += dy * xhat
        db += dy
    tl.store(DW + group * n + cols, dw, inside)
    tl.store(DB + group * n + cols, db, inside)


def layer_norm_backward(fault, dy, x, w, b):
    (m, n), groups = x.shape, triton.cdiv(len(x), 8)
    y, mean, rstd = torch.native_layer_norm(x, [n], w, b, EPS)
    dx, dw, db = torch.zeros_like(x), torch.zeros(groups, n), torch.zeros(groups, n)
    layer_norm_backward_kernel[(groups,)](
        dy, x, y, w, b, mean, rstd, dx, dw, db, m, n, 8, 128, fault
    )
    return dx, dw.sum(0), db.sum(0)


def layer_norm_backward_inputs():
    w = 1 + 0.3 * torch.randn(100)
    w[::9] *= 1e-4  # channels that training has switched off
    return torch.randn(37, 100), torch.randn(37, 100), w, torch.randn(100)


def layer_norm_backward_reference(dy, x, w, b):
    x, w, b = (t.detach().requires_grad_() for t in (x, w, b))
    return torch.autograd.grad(F.layer_norm(x, w.shape, w, b, EPS), (x, w, b), dy)


LAYER_NORM_BACKWARD = Kernel(
    "layer_norm_backward",
    layer_norm_backward_inputs,
    layer_norm_backward_reference,
    layer_norm_backward,
    {
        "no_mean_term": bug("dx lacks the term that comes from the mean.", "formula terms"),
        "unweighted_projection": bug("The projection on xhat omits the weight.", "formula"),
        "clamped_rows": bug("Rows past the end repeat the last in dw and db.", "terms padding"),
        "hoisted_rstd": bug("Each group of rows uses its first row's rstd.", "index row"),
        "from_output": loss(
            "xhat is recovered from the output, which cancels where the weight is small.",
            "unstable-algorithm",
        ),
    },
)


@triton.jit
def add_rms_norm_kernel(X, R, W, Y, Sum, n, eps, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + cols, cols < n
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    h = x + tl.load(R + at, inside, 0.0).to(tl.float32)
    tl.store(Sum + at, h, inside)
    squares = x * x if FAULT == "before_residual" else h * h
    if FAULT == "squares_underflow":
        squares = squares.to(tl.float16).to(tl.float32)
    power = tl.sum(squares) / n
    rms = tl.sqrt(power) + eps if FAULT == "eps_outside" else tl.sqrt(power + eps)
    w = tl.load(W + cols, inside).to(tl.float32)
    y = h / rms * w + 1 if FAULT == "misplaced_one" else h / rms * (1 + w)
    tl.store(Y + at, y, inside)


def add_rms_norm(fault, x, residual, w):
    y, total = torch.zeros_like(x), torch.zeros_like(x)
    add_rms_norm_kernel[(len(x),)](x, residual, w, y, total, x.shape[1], RMS_EPS, 256, fault)
    return y, total


def add_rms_norm_inputs():
    sizes = torch.logspace(-4, 0.5, 31)[torch.randperm(31), None]
    x, residual = torch.randn(2, 31, 176) * sizes
    return x.half(), (0.5 * residual).half(), (0.2 * torch.randn(176)).half()


def add_rms_norm_reference(x, residual, w):
    h = wide(x) + wide(residual)
    y = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + RMS_EPS) * (1 + wide(w))
    return y.to(x.dtype), h.to(x.dtype)


ADD_RMS_NORM = Kernel(
    "add_rms_norm",
    add_rms_norm_inputs,
    add_rms_norm_reference,
    add_rms_norm,
    {
        "before_residual": bug("The RMS is taken before the residual is added.", "formula"),
        "eps_outside": bug("Epsilon is added outside the square root.", "formula row"),
        "misplaced_one": bug("The 1 of (1 + w) is added after the product.", "formula"),
        "squares_underflow": loss(
            "The squares are float16, and underflow in small rows.",
            "float16 flush-to-zero",
        ),
    },
)

KERNELS = [LAYER_NORM, LAYER_NORM_BACKWARD, ADD_RMS_NORM]
