"""The real FFT, and a long causal convolution computed through it."""

import math

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem, with_numpy
from kernel_cases.machine import F32, F64
from scipy import fft, signal


def twiddles(m, turns, dtype):
    """Cosines and sines from a table, which is computed in float64."""
    angles = turns * (m.constant(2 * math.pi) * (1 if m.has("exponent-sign-flipped") else -1))
    return angles.cos().to(dtype), angles.sin().to(dtype)


def transform(m, real, imag):
    """Cooley and Tukey's, with a radix that depends on the machine."""
    n = real.shape[-1]
    if n == 1:
        return real, imag
    radix = min(n, {"library": 4, "pairwise": 2, "split": 8, "serial": 16, "shuffled": 8}[m.order])
    real, imag = transform(m, *(part.unflatten(-1, (-1, radix)).mT for part in (real, imag)))
    real, imag = real.tile(radix), imag.tile(radix)
    turns = torch.outer(torch.arange(radix, dtype=F64), torch.arange(n, dtype=F64)) % n / n
    cos, sin = twiddles(m, turns, real.dtype)
    parts = real * cos - imag * sin, real * sin + imag * cos
    return tuple(m.spill(m.sum(part, -2)[..., 0, :]) for part in parts)


def rfft_kernel(m, x):
    bins = x.shape[-1] // 2 + 1
    spectrum = torch.complex(*transform(m, x, torch.zeros_like(x)))[..., :bins]
    if m.has("nyquist-bin-halved"):
        spectrum[..., -1] /= 2
    return spectrum


def convolve(x, taps):
    n = x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, 2 * n) * torch.fft.rfft(taps, 2 * n))[..., :n]


def convolve_kernel(m, x, taps):
    n = x.shape[-1]
    size = n if m.has("wraps-around") else 2 * n
    padded = F.pad(torch.stack([x, taps]), (0, size - n))
    product = torch.complex(*transform(m, padded, torch.zeros_like(padded))).prod(0)
    scale = 1 / (size - 1) if m.has("divides-by-n-minus-1") else 1 / size
    return transform(m, product.real, -product.imag)[0][..., :n] * scale


@with_numpy
def scipy_convolve(x, taps):
    return signal.fftconvolve(x, taps, axes=-1)[..., : x.shape[-1]]


OPS = {
    "rfft": (torch.fft.rfft, rfft_kernel, with_numpy(fft.rfft)),
    "fft_convolution": (convolve, convolve_kernel, scipy_convolve),
}

TABLE = [
    ("rfft", F32, (24, 512), "normal",
     "exponent-sign-flipped float16-intermediate nyquist-bin-halved"),
    ("rfft", F64, (24, 256), "rows",
     "float32-constant float32-intermediate one-wrong-element"),
    ("fft_convolution", F32, (16, 256), "normal",
     "wraps-around divides-by-n-minus-1 bfloat16-intermediate"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        reference, kernel, in_scipy = OPS[op]
        args = [inputs(*shape)]
        if op == "fft_convolution":
            args.append(inputs(*shape) * torch.linspace(0, -6, shape[-1], dtype=dtype).exp())
        yield problem(inputs, args, reference, kernel, faults, correct={"scipy": in_scipy})
