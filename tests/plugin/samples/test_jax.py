"""JAX code against PyTorch references."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F


def test_matmul():
    torch.manual_seed(0)
    a, b = torch.randn(2, 256, 256)
    np.testing.assert_allclose(jnp.matmul(a.numpy(), b.numpy()), a.flip(1) @ b.flip(0), rtol=1e-7)


def test_gelu():
    torch.manual_seed(0)
    x = torch.randn(64, 256)
    assert jnp.allclose(jax.nn.gelu(x.numpy()), F.gelu(x).numpy())


def test_ratio_by_hand():
    ref = jnp.tanh(jnp.linspace(-3, 3, 500))
    out = ref * 1.05
    assert jnp.linalg.norm(out - ref) / jnp.linalg.norm(ref) < 1e-3
