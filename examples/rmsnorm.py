"""128 of 16,384 bfloat16 weight gradients are off by a quarter. Is that just bfloat16?

The kernel below sums the gradient in tiles, and one tile of one split is never added.
"""

import torch
from showing import show_assert_close

import closecall

ROWS, WIDTH, EPS = 256, 16384, 1e-5
BLOCK, SPLITS = 128, 4


def reference(x, weight, grad):
    weight.requires_grad_()
    output = torch.nn.functional.rms_norm(x, (WIDTH,), weight, EPS)
    return torch.autograd.grad(output, weight, grad)[0]


def kernel(x, weight, grad):
    x = x.float()
    terms = grad * x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()
    partial_sums = terms.view(SPLITS, ROWS // SPLITS, WIDTH // BLOCK, BLOCK).sum(1)
    partial_sums[2, 77] = 0  # the fault
    return partial_sums.sum(0).flatten().to(weight.dtype)


torch.manual_seed(0)
x, grad = torch.rand(2, ROWS, WIDTH).bfloat16()
args = x, torch.ones(WIDTH).bfloat16(), grad
actual = kernel(*args)

show_assert_close(actual, reference(*args), rtol=0.1, atol=0.1)
print(closecall.judge(actual, reference, args))
