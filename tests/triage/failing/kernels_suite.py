"""PyTorch checks that fail on purpose. Each name ends with what triage should call it."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck
from torch.testing import assert_close

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def on(dtype):
    return pytest.mark.parametrize("dtype", [dtype], ids=[str(dtype).removeprefix("torch.")])


def normal(*shape, dtype=F32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64).to(dtype)


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Function.apply


@on(BF16)
def test_silu_in_steps(dtype):
    x = normal(40, 50, dtype=dtype)
    assert_close(x * torch.sigmoid(x), F.silu(x), rtol=1e-3, atol=1e-5)


@on(F64)
def test_exp_through_float32(dtype):
    x = normal(200, dtype=dtype)
    assert_close(x.float().exp().double(), x.exp(), rtol=1e-12, atol=1e-12)


@on(F32)
def test_tf32_operands(dtype):
    a, b = normal(32, 256), normal(256, 32, seed=1)
    assert_close(a.half().float() @ b.half().float(), a @ b, rtol=1e-4, atol=1e-4)


@on(F32)
def test_wrong_epsilon(dtype):
    x = normal(16, 256) / 4
    assert_close(F.rms_norm(x, (256,), eps=1e-5), F.rms_norm(x, (256,), eps=1e-6))


class TestLayouts:
    @on(BF16)
    def test_one_block(self, dtype):
        due = 100 + 10 * normal(4096, dtype=dtype)
        got = due.clone()
        got[640:704] *= 0.75 + normal(64, dtype=dtype) / 50
        assert_close(got, due)

    @on(F16)
    def test_unwritten_tail(self, dtype):
        due = normal(1000, dtype=dtype)
        assert_close(torch.cat([due[:960], torch.zeros(40, dtype=dtype)]), due)

    @on(F32)
    def test_reshape_for_transpose(self, dtype):
        x = normal(20, 30)
        print("RuntimeError: a handled one, that the test only prints")
        assert_close(x.reshape(30, 20), x.T)

    @pytest.mark.parametrize("label", ["a b - c", "x::y[0]"])
    def test_shape(self, label):
        assert_close(torch.zeros(3), torch.zeros(4))


def test_gradient_factor():
    cube = with_backward(lambda x: x**3, lambda grad, x: grad * 2 * x**2)
    gradcheck(cube, normal(4, dtype=F64).requires_grad_())


def test_gradient_lost_in_fast_mode():
    square = with_backward(lambda x: x * x, lambda grad, x: grad * 0)
    gradcheck(square, normal(4, dtype=F64).requires_grad_(), fast_mode=True)


def test_forward_in_float32():
    weight = 5 * normal(3, 4, dtype=F64, seed=1)
    gradcheck(lambda x: (weight @ x).float().double(), normal(4, dtype=F64).requires_grad_())


def test_gradient_at_a_kink():
    gradcheck(F.relu, torch.tensor([2.0, 0.0, -1.0], dtype=F64, requires_grad=True))


def test_missing_kernel():
    torch.histc(torch.arange(5))


def test_chained():
    try:
        assert_close(torch.arange(40) // 3, torch.arange(40) // 4)
    except AssertionError as error:
        raise RuntimeError("sample 3 failed") from error


def test_passes_noisily():
    print("AssertionError: Tensor-likes are not close!\n\nMismatched elements: 1 / 7 (14.3%)")


@pytest.mark.xfail(reason="AssertionError: Tensor-likes are not close!")
def test_known_gap():
    assert_close(torch.ones(3), torch.zeros(3))
