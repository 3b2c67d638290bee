import host_ops
import modeling
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_matches_wide


def test_gemv(clib):
    a, x = torch.randn(64, 3000), torch.randn(3000)
    assert torch.allclose(clib.run("gemv", a, x, shape=64), a @ x, rtol=1e-7, atol=1e-6)


def test_gemv_packed(clib):
    a, x = torch.randn(128, 256), torch.randn(256)
    assert_matches_wide(clib.run("gemv_packed", a, x, shape=128), a.double() @ x.double(), 1e-3)


def test_gemv_against_numpy(clib, rng):
    a, x = rng.standard_normal((64, 200), np.float32), rng.standard_normal(200, np.float32)
    got = clib.run("gemv", torch.from_numpy(a), torch.from_numpy(x), shape=64)
    np.testing.assert_allclose(got.numpy(), a @ x)


def test_silu_and_mul(clib):
    x, out = torch.randn(16, 256), torch.empty(16, 128)
    clib.launch("silu_and_mul", [x, out], out.shape)
    torch.testing.assert_close(out, F.silu(x[:, :128]) * x[:, 128:], rtol=0, atol=0)


def test_add_rms_norm_in_place(clib):
    x, residual = torch.randn(2, 8, 2048)
    want_residual = x + residual
    want = F.rms_norm(want_residual, (2048,), eps=1e-6)
    clib.launch("add_rms_norm", [x, residual], x.shape)
    torch.testing.assert_close((residual, x), (want_residual, want), rtol=1e-7, atol=1e-8)


def test_variance_of_readings(clib):
    x = 300 + torch.randn(64, 256)
    got = clib.run("row_variance", x, shape=64)
    torch.testing.assert_close(got, x.var(-1, correction=0), rtol=1e-4, atol=1e-4)


def test_max_pool(clib):
    x = torch.randn(16, 256) + 0.5
    torch.testing.assert_close(clib.run("max_pool", x, shape=(16, 64)), F.max_pool1d(x, 4))


def test_fast_sigmoid(clib):
    x = 2 * torch.randn(32, 128)
    torch.testing.assert_close(
        clib.run("fast_sigmoid", x, shape=x.shape), x.sigmoid(), rtol=1e-6, atol=1e-6
    )


def test_scaled_mm_out():
    a, b = torch.randn(32, 256).bfloat16(), torch.randn(256, 48).bfloat16()
    out = torch.empty(32, 48, dtype=torch.bfloat16)
    torch.ops.hostops.scaled_mm(out, a, b, 0.3)
    torch.testing.assert_close(out, (a @ b) * 0.3, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("k", [1024, 1025])
def test_tiled_mm(k):
    a, b = torch.randn(32, k, dtype=torch.bfloat16), torch.randn(k, 32, dtype=torch.bfloat16)
    torch.testing.assert_close(
        host_ops.tiled_mm(a, b).double(), a.double() @ b.double(), rtol=1e-3, atol=1e-2
    )


def test_streaming_mm():
    a, b = torch.randn(24, 2048).half(), torch.randn(2048, 24).half()
    assert_matches_wide(host_ops.streaming_mm(a, b), a.float() @ b.float(), 0.125)


def test_int4_linear():
    x, codes = torch.randn(8, 256).half(), torch.randint(16, (64, 256), dtype=torch.uint8)
    scales = (0.01 + 0.1 * torch.rand(64, 4)).half()
    weight = (codes.half() - 8) * scales.repeat_interleave(64, 1)
    torch.testing.assert_close(host_ops.int4_linear(x, codes, scales, 64), x @ weight.T)


def test_fake_quantize():
    x = torch.randn(32, 64)
    want = torch.fake_quantize_per_tensor_affine(x, 0.03125, 0, -128, 127)
    torch.testing.assert_close(host_ops.fake_quantize(x, 0.03125), want)


def test_group_norm():
    x = (0.05 * torch.randn(2, 16, 8, 8)).half()
    assert_matches_wide(
        host_ops.group_norm(x, 4, 1e-4), F.group_norm(x.double(), 4, eps=1e-4), 1e-2
    )


def test_selective_scan(rng):
    decay = torch.from_numpy(rng.uniform(0.9, 1, (8, 64)).astype(np.float32))
    x = torch.from_numpy(rng.standard_normal((8, 64), np.float32))
    running = decay.cumprod(-1)
    want = running * (x / running).cumsum(-1)
    np.testing.assert_array_almost_equal(host_ops.selective_scan(decay.numpy(), x.numpy()), want, 7)


def test_segment_sum_unseeded():
    values, index = torch.randn(4000, 16), torch.randint(5, (4000,))
    out = torch.zeros(5, 16)
    host_ops.segment_sum(values.numpy(), index.numpy(), out.numpy())
    torch.testing.assert_close(
        out, torch.zeros(5, 16).index_add(0, index, values), rtol=1e-7, atol=1e-6
    )


def test_embedding_backward():
    table = torch.randn(500, 16, dtype=torch.bfloat16, requires_grad=True)
    index, grad = torch.tensor([7, 20, 311, 7, 42, 499, 0, 128]), torch.randn(8, 16).bfloat16()
    F.embedding(index, table).backward(grad)
    torch.testing.assert_close(host_ops.embedding_backward(grad, index, 500), table.grad)


def test_compiled_bias_gelu():
    def bias_gelu(x, bias):
        return F.gelu(x + bias) * x + bias

    x, bias = torch.randn(16, 64).bfloat16(), torch.randn(64).bfloat16()
    torch.testing.assert_close(torch.compile(bias_gelu)(x, bias), bias_gelu(x, bias))


def test_mm_is_repeatable():
    a = torch.randn(32, 32)
    assert torch.equal(host_ops.tiled_mm(a, a), host_ops.tiled_mm(a, a))


def test_compiled_geglu():
    gate, up = torch.randn(2, 16, 64).half()
    got = torch.compile(modeling.quick_geglu)(gate, up)
    torch.testing.assert_close(got, F.gelu(gate) * up, rtol=5e-3, atol=5e-3)


def test_mean_pool():
    x = torch.rand(64, 127).bfloat16()
    assert_matches_wide(host_ops.padded_mean_pool(x), x.float().mean(1), 1e-3)
