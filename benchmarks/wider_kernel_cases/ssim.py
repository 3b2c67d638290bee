"""The map of structural similarity, with the Gaussian window applied in two passes."""

import math

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F16, F32, F64

from .parts import held, wide

REACH, SIGMA, C1, C2, TILE = 5, 1.5, 0.01**2, 0.03**2, 32


def gaussian(dtype):
    return torch.exp(-(torch.arange(-REACH, REACH + 1, dtype=dtype) ** 2) / (2 * SIGMA**2))


def ssim(first, second):
    x, y = wide(first), wide(second)
    taps = gaussian(x.dtype)
    taps = taps / taps.sum()
    window = torch.outer(taps, taps).expand(x.shape[1], 1, -1, -1)

    def blur(image):
        return F.conv2d(image, window, padding=REACH, groups=x.shape[1])

    mean_x, mean_y = blur(x), blur(y)
    var_x, var_y = blur(x * x) - mean_x**2, blur(y * y) - mean_y**2
    covariance = blur(x * y) - mean_x * mean_y
    top = (2 * mean_x * mean_y + C1) * (2 * covariance + C2)
    return (top / ((mean_x**2 + mean_y**2 + C1) * (var_x + var_y + C2))).to(first.dtype)


def blur_rows(m, x):
    taps = gaussian(F64)
    taps = taps / (SIGMA * math.sqrt(2 * math.pi) if m.has("window-not-normalised") else taps.sum())
    taps = torch.tensor([m.constant(tap) for tap in taps.tolist()], dtype=x.dtype)
    mode = "replicate" if m.has("border-repeated") else "constant"
    padded = F.pad(x.flatten(0, -2), (REACH, REACH), mode).unflatten(0, x.shape[:-1])
    terms = padded.unfold(-1, len(taps), 1) * taps
    if m.has("halo-one-short"):
        terms[..., TILE - 1 :: TILE, -1] = 0
    return m.sum(terms)[..., 0]


def kernel(m, x, y):
    """The moments cancel, so they stay wide. The two variances share one blur."""
    planes = torch.stack([x, y, x * x + y * y, x * y])
    mean_x, mean_y, squares, product = blur_rows(m, held(m, blur_rows(m, planes)).mT).mT
    cross, power = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    c1, c2 = (C2, C1) if m.has("constants-swapped") else (C1, C2)
    luminance = m.store(m.div(2 * cross + c1, power + c1))
    return luminance * m.store(m.div(2 * (product - cross) + c2, squares - power + c2))


TABLE = [  # the number is the noise that sets the second image apart
    (F32, (1, 3, 45, 70), "noise", 0.2, "window-not-normalised float16-intermediate"),
    (F32, (2, 1, 50, 39), "smooth", 0.05, "border-repeated constants-swapped halo-one-short"),
    (F16, (1, 3, 40, 52), "noise", 0.3, "bfloat16-intermediate halo-one-short"),
    (F64, (1, 2, 33, 35), "smooth", 0.1, "float32-constant float32-accumulator"),
]


def problems(seed):
    for dtype, shape, texture, noise, faults in TABLE:
        inputs = Inputs(seed, "ssim", dtype, shape, "positive", texture)
        image = inputs(*shape)
        if texture == "smooth":
            image = F.interpolate(image[..., ::4, ::4], shape[2:], mode="bilinear")
        args = [image, (image + inputs.normal(*shape, scale=noise)).clamp(0, 1)]
        yield problem(inputs, args, ssim, kernel, faults)
