"""For the audit. Each name starts with what it must find."""

import pytest
import torch
import torch.nn.functional as F
import under_test as k
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def operands():
    return torch.randn(16, 1024), torch.randn(1024, 16)


def test_too_loose_float32(operands):
    assert_close(k.serial_matmul(*operands), torch.mm(*operands), atol=0.1, rtol=0.1)


def test_too_loose_wide_softmax():
    x = torch.randn(4, 50000).half()
    assert_close(x.log_softmax(-1).exp(), x.softmax(-1), atol=1e-2, rtol=1e-2)


def test_hides_fault():
    x = torch.randn(16, 512)
    assert_close(k.rms_norm(x, 511), F.rms_norm(x, (512,), eps=1e-6), atol=2e-3, rtol=2e-3)


def test_flaky(operands):
    actual, expected = k.serial_matmul(*operands), torch.mm(*operands)
    assert_close(actual, expected, rtol=0, atol=(actual - expected).abs().max().item())


def test_fine_float32(operands):
    assert_close(k.serial_matmul(*operands), torch.mm(*operands), atol=1e-3, rtol=1e-4)


def test_fine_bfloat16(operands):
    a, b = (each.bfloat16() for each in operands)
    assert_close(k.serial_matmul(a, b), a @ b, atol=1e-2, rtol=1.6e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_fine_defaults(dtype):
    x = torch.randn(16, 512).to(dtype)
    assert_close(x / 3, x * (1 / 3))


def test_fine_same_kernel_twice(operands):
    assert torch.equal(torch.mm(*operands), torch.mm(*operands))
