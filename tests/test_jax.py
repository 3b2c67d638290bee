"""JAX arrays as the output under test."""

import pytest
import torch
import torch.nn.functional as F

from closecall import compare, judge

jax = pytest.importorskip("jax")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_array_is_judged_in_its_own_dtype(dtype):
    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    actual = jax.numpy.tanh(jax.numpy.asarray(x.float().numpy(), dtype))
    assert judge({"y": actual}, lambda x: {"y": x.tanh()}, x)
    assert compare(actual, x.tanh())
    assert judge(-actual, torch.tanh, x).cause == "sign"


def test_the_two_libraries_differ_in_their_default_gelu():
    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))
    assert judge(lambda x: jax.nn.gelu(x.numpy()), F.gelu, x).cause == "formula"
    assert judge(lambda x: jax.nn.gelu(x.numpy(), approximate=False), F.gelu, x)
