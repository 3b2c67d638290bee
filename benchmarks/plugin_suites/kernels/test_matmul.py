import unittest

import backend
import layers
import numpy as np
import pytest
import torch
import torch.nn.functional as F


@pytest.fixture
def operands(seeded):
    return torch.randn(16, 2048), torch.randn(2048, 24)


def test_gemm(operands):
    a, b = operands
    torch.testing.assert_close(backend.gemm(a, b), a @ b)


def test_packed_gemm(seeded):
    a, b = torch.randn(32, 64), torch.randn(64, 32)
    torch.testing.assert_close(a @ b, backend.packed_gemm(a, b), atol=1e-4, rtol=1e-4)


def test_gemm_tells_operands_apart():
    a, b = torch.randn(2, 8, 8)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(backend.gemm(a, b), b @ a)


def test_addmm():
    c, a, b = torch.randn(3, 10, 10, dtype=torch.float64)
    actual = backend.addmm(c, a, b, beta=0.6, alpha=0.2)
    expected = torch.addmm(c, a, b, beta=0.6, alpha=0.2)
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-10)


def test_sharded_linear():
    x, weight = torch.randn(64, 1024), torch.randn(64, 1024)
    assert torch.allclose(layers.sharded_linear(x, weight, 7), F.linear(x, weight))


class ConvolutionTest(unittest.TestCase):
    def test_im2col(self):
        image, weight = 255 * torch.rand(2, 64, 12, 12), torch.randn(16, 64, 3, 3)
        expected = F.conv2d(image, weight, padding=1)
        self.assertTrue(torch.allclose(layers.im2col_conv(image, weight), expected, atol=1e-4))


def test_merged_adapter(seeded):
    base = torch.nn.Linear(256, 256)
    down, up = torch.randn(8, 256), torch.randn(256, 8)
    x = torch.randn(32, 256)
    with torch.no_grad():
        separate = base(x) + x @ down.T @ up.T
        base.weight.addmm_(up, down)
        torch.testing.assert_close(base(x), separate)
