"""Three ordinary tests that fail, and that know nothing of closecall: `make demo` runs them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def matmul(a, b):
    """Adds the products one after another."""
    products = a.numpy()[:, :, None] * b.numpy()
    return torch.from_numpy(np.add.accumulate(products, axis=1)[:, -1])


def layer_norm(x):
    centred = x.numpy() - x.numpy().mean(-1, keepdims=True)
    return torch.from_numpy(centred / np.sqrt(centred.var(-1, ddof=1, keepdims=True) + 1e-5))


def attention(q, k, v):
    weights = (q @ k.mT / 8).softmax(-1).half()
    return weights.float() @ v


def test_matmul():
    torch.manual_seed(0)
    a, b = torch.randn(32, 4096), torch.randn(4096, 32)
    assert_close(matmul(a, b), a @ b)


def test_layer_norm():
    torch.manual_seed(0)
    x = torch.randn(32, 4096)
    assert_close(layer_norm(x), F.layer_norm(x, [4096]))


def test_attention():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 4, 128, 64)
    assert_close(attention(q, k, v), F.scaled_dot_product_attention(q, k, v))
