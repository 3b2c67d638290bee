"""Any ordinary PyTorch code can be the reference: its own result passes, and a fault does not."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import judge

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def check(reference, *args, max_ulps=20):
    """Pass the reference's own result, and find one element that is made a quarter too large.

    The pass must be sharp too: these short programs are resolved to under 10 ulp.
    """
    verdict = judge(reference, reference, args)
    assert verdict.kind == "rounding", verdict
    eps = torch.finfo(reference(*(arg.clone() for arg in args)).dtype).eps
    assert eps / 4 < verdict.resolution < max_ulps * eps, verdict

    def faulty(*args):
        result = reference(*args).detach().clone(memory_format=torch.contiguous_format)
        result.view(-1)[result.abs().argmax()] *= 1.25
        return result

    verdict = judge(faulty, reference, args)
    assert verdict.kind == "bug", verdict


def input_gradient(function):
    def gradient(x):
        output = function(x.requires_grad_())
        weights = torch.arange(output.numel()).cos().view(output.shape).to(output.dtype)
        return torch.autograd.grad(output, x, weights)[0]

    return gradient


def conv_net():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 5))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_function_in_each_float_dtype(dtype):
    a, b = torch.randn(2, 24, 24).to(dtype)
    check(lambda a, b: F.layer_norm(F.gelu(a @ b), (24,)), a, b)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_outputs(dtype):
    a, b = torch.randn(2, 16, 16, dtype=dtype)
    # The rules for the FFT and for complex products are loose.
    check(lambda a, b: torch.fft.fft(a @ b.conj()) * (0.1 + 0.3j), a, b, max_ulps=70)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_outputs(dtype):
    def quantise(x):
        return (x * 3).to(dtype)

    x = torch.randn(1000)
    assert judge(quantise(x), quantise, x)
    assert judge(quantise(x * 1.2), quantise, x).kind == "bug"


def test_integers_are_exact_beyond_the_reach_of_float64():
    x = torch.arange(100) + 2**58
    assert judge(x + x + x, lambda x: x * 3, x)
    assert judge((x.double() * 3).long(), lambda x: x * 3, x).kind == "bug"


def test_a_quantiser_may_take_either_side_of_a_near_tie_but_not_round_down():
    def quantise(x):
        return (x / 0.07).round().to(torch.int8)

    x = (torch.arange(-100, 100) + 0.5) * 0.07
    in_float64 = quantise(x.double())
    assert not in_float64.equal(quantise(x))
    assert judge(in_float64, quantise, x)
    assert judge(quantise(x), quantise, x)
    x = torch.randn(200)
    assert judge((x / 0.07).floor().to(torch.int8), quantise, x).kind == "bug"


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_conv_net(training):
    check(conv_net().train(training), torch.randn(4, 3, 8, 8))


def test_the_backward_pass_of_a_conv_net():
    check(input_gradient(conv_net()), torch.randn(4, 3, 8, 8))


def test_an_lstm_and_its_backward_pass():
    lstm, x = nn.LSTM(4, 8), torch.randn(3, 2, 4)
    check(lambda x: lstm(x)[0], x)
    check(input_gradient(lambda x: lstm(x)[0]), x)


def test_attention_with_a_padding_mask():
    attention = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    padding = torch.arange(6) >= torch.tensor([[4], [6]])
    check(lambda x, mask: attention(x, x, x, mask)[0], torch.randn(2, 6, 16), padding)


def test_attention_with_a_row_that_is_all_masked():
    mask = torch.ones(8, 8).tril(-1).bool()
    check(F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 8, 16), mask)


def test_running_statistics_that_are_updated_in_place():
    def running_variance(x, mean, variance):
        F.batch_norm(x, mean, variance, training=True)
        return variance

    x = torch.randn(64, 4)
    args = x, torch.zeros(4), torch.ones(4)
    assert judge(0.9 + 0.1 * x.var(0), running_variance, args)
    assert judge(0.9 + 0.1 * x.var(0, correction=0), running_variance, args).kind == "bug"


def test_writes_through_views():
    def overwrite(x):
        x[::2].T.mul_(3)
        x.diagonal().exp_()
        x[1] = x[0] + 1
        return x

    check(overwrite, torch.randn(8, 8))


@pytest.mark.parametrize(
    "wrap",
    [
        torch.autocast("cpu"),
        torch.inference_mode(),
        torch.no_grad(),
        lambda function: torch.vmap(function, (0, None)),
        lambda function: torch.compile(function, backend="eager"),
    ],
    ids=["autocast", "inference_mode", "no_grad", "vmap", "compile"],
)
def test_a_reference_under_a_mode_or_transform(wrap):
    check(wrap(lambda x, weight: F.linear(x, weight).tanh()), *torch.randn(2, 16, 16))


def test_random_ops_draw_the_same_numbers_on_both_sides():
    check(lambda x: F.dropout(x, 0.3) + torch.randn_like(x), torch.randn(32, 32))


def test_another_dropout_mask_decides_nothing():
    def dropout(x):
        return x * (torch.rand(32, 32).T > 0.3) / 0.7

    verdict = judge(dropout, lambda x: F.dropout(x, 0.3), torch.randn(32, 32))
    assert (verdict.kind, verdict.cause) == ("ill-posed", "random")


def test_a_custom_op():
    @torch.library.custom_op(
        "closecall_tests::softmax", mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    def softmax(x):
        return x.softmax(-1)

    check(softmax, torch.randn(16, 64))


def test_an_autograd_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0].square() * grad

    check(input_gradient(Cube.apply), torch.randn(64))


def test_a_numpy_actual():
    a, b = torch.randn(2, 32, 32)
    product = np.einsum("ik,kj->ij", a.numpy(), b.numpy())
    assert judge(product, torch.mm, (a, b))
    assert judge(product.T, torch.mm, (a, b)).cause == "layout"


def test_nested_outputs_name_the_one_that_is_wrong():
    def statistics(x):
        return {"mean": x.mean(1), "extremes": (x.amin(1), x.amax(1))}

    x = torch.randn(32, 16)
    assert judge(statistics(x), statistics, x)
    verdict = judge(statistics(x) | {"mean": x.sum(1)}, statistics, x)
    assert (verdict.kind, verdict.where.output) == ("bug", "mean")


def test_keyword_arguments_reach_both_sides():
    assert judge(torch.softmax, F.softmax, torch.randn(8, 8), {"dim": 0})


@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3)], ids=str)
def test_scalar_and_empty_outputs(shape):
    def two_steps(x):
        return (x / 3).exp()

    assert judge(two_steps, two_steps, torch.randn(shape))


@pytest.mark.parametrize("function", [torch.log, torch.sqrt, torch.tanh, torch.square, torch.relu])
def test_special_values_that_are_due(function):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0, 1e-45, 1e-38, 3e38, -3e38, 1, -1])
    verdict = judge(function(x), function, x)
    assert verdict, verdict


def test_a_swallowed_nan_is_a_bug():
    x = torch.tensor([1, -1, math.nan, 2])
    assert judge(torch.where(x > 0, x, 0), torch.relu, x).kind == "bug"


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_huge_and_tiny_values(scale):
    check(lambda x: (x * 0.3).sum(1), torch.randn(16, 16) * scale)


def test_float64_values_too_small_to_square_keep_their_noise():
    x = torch.linspace(-200, 0, 64, dtype=torch.float64)
    assert judge((x / 3 * 10).exp(), lambda x: (x * (10 / 3)).exp(), x)
    spoilt = (x * (10 / 3)).exp() * (1 + 1e-9 * (x == -200).double())
    assert not judge(spoilt, lambda x: (x * (10 / 3)).exp(), x)
