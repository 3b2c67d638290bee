"""A real Triton kernel, in its interpreter. Each name starts with the kind that is due."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def gated_sum(X, Y, Out, gain, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    gate = tl.sigmoid(tl.load(X + at).to(tl.float32)).to(tl.float16)
    terms = gate.to(tl.float32) * tl.load(Y + at).to(tl.float32)
    tl.store(Out + at, (gain * tl.cumsum(terms, 0)).to(Out.dtype.element_ty))


def check(dtype, is_launched_first, gain=1.0):
    torch.manual_seed(0)
    x, y = torch.randn(2, 8, 64).to(dtype)
    actual = torch.empty_like(x)
    steps = [
        lambda: (x.float().sigmoid() * y.float()).cumsum(1).to(dtype),
        lambda: gated_sum[(len(x),)](x, y, actual, gain, 64),
    ]
    order = -1 if is_launched_first else 1
    expected, _ = [step() for step in steps[::order]][::order]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(params=[True, False], ids=["before", "after"])
def is_launched_first(request):
    return request.param


def test_rounding(is_launched_first):
    check(torch.float16, is_launched_first)


def test_precision_loss(is_launched_first):
    check(torch.float32, is_launched_first)


def test_bug(is_launched_first):
    check(torch.float16, is_launched_first, gain=1.1)
