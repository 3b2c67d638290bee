"""A matmul with an epilogue, and one with packed 4-bit weights."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug, keep_bits, loss

GROUP = 16  # rows of a 4-bit weight that share a scale and a zero point


@triton.jit
def linear_kernel(
    A, B, Bias, C, m, n, k, TILE: tl.constexpr, BAND: tl.constexpr, FAULT: tl.constexpr
):
    """silu(A @ B + bias), with the tiles ordered in bands of rows."""
    pid, per_band = tl.program_id(0), BAND * tl.cdiv(n, TILE)
    first = pid // per_band * BAND
    height = BAND if FAULT == "short_band" else tl.minimum(tl.cdiv(m, TILE) - first, BAND)
    lanes = tl.arange(0, TILE)
    rows = ((first + pid % per_band % height) * TILE + lanes)[:, None]
    cols = (pid % per_band // height * TILE + lanes)[None, :]
    bias = tl.load(Bias + cols, cols < n, 0.0)
    acc = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, TILE):
        ks = (start + lanes) % k if FAULT == "wrapped_k" else start + lanes
        a = tl.load(A + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        base = start if FAULT == "step_without_stride" else ks[:, None] * n - lanes[:, None] * n
        b = tl.load(B + base + lanes[:, None] * n + cols, (ks[:, None] < k) & (cols < n), 0.0)
        if FAULT == "two_of_three_passes":
            a_high, b_high = keep_bits(a, 10), keep_bits(b, 10)
            acc += tl.dot(a_high, b_high, input_precision="ieee")
            acc += tl.dot(keep_bits(a - a_high, 10), b_high, input_precision="ieee")
        else:
            acc += tl.dot(a, b, input_precision="ieee")
        if FAULT == "bias_in_loop":
            acc += bias
    if FAULT != "bias_in_loop" and FAULT != "bias_last":
        acc += bias
    acc *= tl.sigmoid(acc)
    if FAULT == "bias_last":
        acc += bias
    tl.store(C + rows * n + cols, acc, (rows < m) & (cols < n))


def linear(fault, a, b, bias):
    (m, k), n = a.shape, b.shape[1]
    c = torch.zeros(m, n)
    linear_kernel[(triton.cdiv(m, 32) * triton.cdiv(n, 32),)](a, b, bias, c, m, n, k, 32, 2, fault)
    return c


LINEAR = Kernel(
    "linear_silu",
    lambda: (torch.randn(77, 150), torch.randn(150, 90) / 12, 0.1 * torch.randn(90)),
    lambda a, b, bias: F.silu(a @ b + bias),
    linear,
    {
        "short_band": bug(
            "The last band is taken for a full one, so a tile is never written.",
            "block tail zeros index",
        ),
        "wrapped_k": bug("K wraps around instead of being masked.", "terms padding"),
        "step_without_stride": bug("B's pointer advances without its stride.", "layout index"),
        "bias_in_loop": bug("The bias is added once for each tile of K.", "terms formula"),
        "bias_last": bug("The bias is added after the activation.", "formula"),
        "two_of_three_passes": loss(
            "A split TF32 product corrects A only, so B has ten fraction bits.", "tf32"
        ),
    },
)


@triton.jit
def int4_kernel(
    A, Packed, Scale, Zero, C, m, n, k, GROUP: tl.constexpr, TILE: tl.constexpr, FAULT: tl.constexpr
):
    lanes = tl.arange(0, TILE)
    rows = (tl.program_id(0) * TILE + lanes)[:, None]
    cols = (tl.program_id(1) * TILE + lanes)[None, :]
    acc = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, TILE):
        across, down = start + lanes[None, :], start + lanes[:, None]
        a = tl.load(A + rows * k + across, (rows < m) & (across < k), 0.0)
        inside = (down < k) & (cols < n)
        byte = tl.load(Packed + down // 2 * n + cols, inside, 0)
        if FAULT == "sign_extended":
            byte = byte.to(tl.int8, bitcast=True)
        low = down % 2 == (1 if FAULT == "nibble_order" else 0)
        q = tl.where(low, byte & 15, byte >> 4).to(tl.float32)
        group = (start + 0 * down if FAULT == "one_group_a_tile" else down) // GROUP
        scale = tl.load(Scale + group * n + cols, inside, 0.0)
        zero = tl.load(Zero + group * n + cols, inside, 0).to(tl.float32)
        if FAULT == "zero_plus_one":
            zero += 1
        if FAULT == "late_magic_bias":
            acc += tl.dot(a, (q + 1024) * scale, input_precision="ieee")
            acc -= tl.dot(a, (zero + 1024) * scale, input_precision="ieee")
        else:
            acc += tl.dot(a, (q - zero) * scale, input_precision="ieee")
    tl.store(C + rows * n + cols, acc, (rows < m) & (cols < n))


def int4(fault, a, packed, scale, zero):
    (m, k), n = a.shape, packed.shape[1]
    c = torch.zeros(m, n)
    grid = triton.cdiv(m, 32), triton.cdiv(n, 32)
    int4_kernel[grid](a, packed, scale, zero, c, m, n, k, GROUP, 32, fault)
    return c


def int4_inputs():
    packed = torch.randint(256, (72, 50), dtype=torch.uint8)
    zero = torch.randint(6, 10, (9, 50), dtype=torch.uint8)
    return torch.randn(21, 144), packed, 0.02 + 0.01 * torch.rand(9, 50), zero


def int4_reference(a, packed, scale, zero):
    q = torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1).to(a.dtype)
    zero, scale = (t.to(a.dtype).repeat_interleave(GROUP, 0) for t in (zero, scale))
    return a @ ((q - zero) * scale)


INT4 = Kernel(
    "int4_matmul",
    int4_inputs,
    int4_reference,
    int4,
    {
        "nibble_order": bug("The two nibbles of each byte are swapped.", "layout"),
        "sign_extended": bug("The high nibble is shifted out of a signed byte.", "formula sign"),
        "one_group_a_tile": bug(
            "A tile spans two groups, and uses the first one's scale and zero.", "index layout"
        ),
        "zero_plus_one": bug("The zero point is one too high.", "formula offset index"),
        "late_magic_bias": loss(
            "The unpacking bias of 1024 is removed after the product, and cancels.",
            "unstable-algorithm",
        ),
    },
)

KERNELS = [LINEAR, INT4]
