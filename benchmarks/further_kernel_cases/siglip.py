"""SigLIP's pairwise sigmoid loss by blocks of texts: both gradients and each image's loss."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32
from wider_kernel_cases.parts import wide

from .parts import logistic, softplus

SCALE, BIAS, BLOCK = 10.0, -4.0, 32


def siglip(images, texts):
    images, texts = (x.detach().requires_grad_() for x in (images, texts))
    logits = SCALE * wide(images @ texts.T) + BIAS
    signs = 2 * torch.eye(len(images), dtype=logits.dtype) - 1
    losses = -F.logsigmoid(signs * logits).sum(-1)
    return *torch.autograd.grad(losses.sum(), (images, texts)), losses.detach().to(images.dtype)


def kernel(m, images, texts):
    count = len(texts)
    if m.has("padded-texts-counted"):
        texts = F.pad(texts, (0, 0, 0, -count % BLOCK))
    image_grad, text_grads, losses = 0.0, [], 0.0
    for i, block in enumerate(texts.split(BLOCK)):
        start = 0 if m.has("diagonal-in-every-block") else i * BLOCK
        matched = torch.arange(count)[:, None] == start + torch.arange(len(block))
        signs = 1 - 2 * matched.to(images.dtype)
        against = signs * (SCALE * m.spill(m.matmul(images, block.T)) + BIAS)
        losses = losses + m.sum(softplus(m, against))[:, 0]
        slopes = m.narrow(SCALE * signs * logistic(m, against))
        if m.has("small-slopes-skipped"):
            slopes = slopes * (slopes.abs() > 2**-6)
        if m.has("gradient-overwritten") and len(block) < BLOCK:
            image_grad = 0.0
        image_grad = image_grad + m.matmul(slopes, block)
        text_grads.append(m.matmul(slopes.T, images))
    text_grad = torch.cat(text_grads)[:count]
    return image_grad, text_grad / SCALE if m.has("text-unscaled") else text_grad, losses


TABLE = [
    (F32, (70, 64), "normal", "undeclared-tf32 small-slopes-skipped padded-texts-counted"),
    (F32, (45, 100), "heavy", "bfloat16-intermediate text-unscaled"),
    (F16, (100, 48), "normal", "bfloat16-operands diagonal-in-every-block small-slopes-skipped"),
    (BF16, (37, 128), "normal", "gradient-overwritten padded-texts-counted last-column-unwritten"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "siglip", dtype, shape, kind)
        images = inputs(*shape, dtype=F32)
        texts = images + inputs(*shape, scale=2, dtype=F32)
        args = [F.normalize(x).to(dtype) for x in (images, texts)]
        yield problem(inputs, args, siglip, kernel, faults)
