"""Right mathematics in a form that the reference does not spell out is never a bug."""

import math

import pytest
import torch
import torch.nn.functional as F

from closecall import judge

UNSTABLE = "precision-loss", "unstable-algorithm"


def said(verdict):
    return verdict.kind, verdict.cause


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_flash_attention_backward_against_autograd_on_peaked_scores(dtype):
    def reference(q, k, v, grad):
        q, k, v = (each.detach().float().requires_grad_() for each in (q, k, v))
        found = torch.autograd.grad((q @ k.T).softmax(-1) @ v, (q, k, v), grad.float())
        return [each.to(dtype) for each in found]

    def flash(*args):
        q, k, v, grad = (each.float() for each in args)
        weights = (q @ k.T - (q @ k.T).logsumexp(-1, True)).exp()
        out = (weights @ v).to(dtype)
        slope = weights * (grad @ v.T - (grad * out).sum(-1, True))
        return [each.to(dtype) for each in (slope @ k, slope.T @ q, weights.T @ grad)]

    args = [(torch.randn(40, 24) * size).to(dtype) for size in (1.5, 1.5, 1, 1)]
    assert judge(flash(*args), reference, args)
    assert not judge(flash(args[0] * 1.1, *args[1:]), reference, args)


def test_a_decayed_sum_from_differences_of_a_running_logarithm():
    def reference(x, rates):
        states = [x[0]]
        for value, rate in zip(x[1:], rates[1:], strict=True):
            states.append(states[-1] * (-rate).exp() + value)
        return torch.stack(states)

    x, rates = torch.randn(24, 32), torch.rand(24, 32) * 2
    total = rates.cumsum(0).T
    chunked = ((total[:, None] - total[..., None]).exp().tril() * x.T[:, None]).sum(-1).T
    verdict = judge(chunked, reference, (x, rates))
    assert (verdict.kind, verdict.confidence) == ("rounding", "likely")
    assert not judge(chunked * (1 + 2e-6), reference, (x, rates))


@pytest.mark.parametrize("rows", [3, 40])
def test_moments_in_one_pass_in_any_order(rows):
    x = torch.randn(rows, 1500) + 60

    def average(terms):
        return terms.view(rows, 3, -1).transpose(1, 2).numpy().cumsum(1)[:, -1].sum(-1) / 1500

    mean, square = (torch.from_numpy(average(each))[:, None] for each in (x, x * x))
    normed = (x - x.mean(-1, True)) * (square - mean * mean + 1e-5).rsqrt()
    assert said(judge(normed, lambda x: F.layer_norm(x, [1500]), x)) == UNSTABLE


def test_an_identity_loses_digits_near_a_zero_and_a_wrong_constant_is_a_bug():
    x = torch.rand(3000) * 6
    assert said(judge((math.pi / 2 - x).sin(), torch.cos, x)) == UNSTABLE
    assert judge((1.56 - x).sin(), torch.cos, x).kind == "bug"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_cancellation_on_sorted_inputs_is_no_block(dtype):
    x = torch.linspace(-9, 9, 1024).to(dtype)
    assert said(judge((1 + (x / 2).tanh()) / 2, torch.sigmoid, x)) == UNSTABLE


def test_huge_results_do_not_excuse_the_small_ones():
    x = torch.rand(800) * 120 - 40
    verdict = judge(torch.where(x < -30, 0.5, x.exp() + 1), lambda x: x.exp() + 1, x)
    assert (verdict.kind, verdict.evidence["finding"]) == ("bug", "wrong_range")
    assert -31 < verdict.evidence["high"] < -29


def test_a_branch_on_sorted_inputs_is_told_by_its_values():
    x = torch.linspace(-5, 5, 777)
    verdict = judge(torch.where((x > 1) & (x < 2), x.atan(), x.tanh()), torch.tanh, x)
    assert (verdict.kind, verdict.cause, verdict.confidence) == ("bug", None, "likely")
    assert "from 1.01 to 2" in verdict.summary


def test_a_tail_of_sorted_inputs_is_still_a_tail():
    x = torch.linspace(1, 5, 140)
    verdict = judge(F.pad(x[:128].log(), (0, 12)), torch.log, x)
    assert (verdict.cause, verdict.confidence) == ("tail", "likely")


def test_a_wrong_border_is_no_narrow_format():
    def blur(x, mode="constant"):
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode), 3, 1)

    x = torch.randn(1, 3, 7, 7) / 10 + torch.ones(7, 7).tril()
    assert judge(blur(x, "replicate") / 50 + blur(x) * 0.98, blur, x).kind == "bug"


def test_noise_that_no_replay_gives_names_no_format():
    x = torch.randn(30, 200)
    noisy = x.softmax(-1) * (1 + 3e-4 * torch.randn(30, 200))
    assert said(judge(noisy, lambda x: x.softmax(-1), x)) == ("precision-loss", None)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 3e-21), (torch.float64, 1e-158)])
def test_subnormal_products(dtype, size):
    a, b = torch.randn(2, 12, 12, dtype=dtype) * size
    assert judge(a @ b, torch.mm, (a, b))
    assert not judge(a @ b * 1.2, torch.mm, (a, b))


@pytest.mark.parametrize("size", [1e200, 1e-200])
@pytest.mark.parametrize("reference", [lambda x: x.sum(0), lambda x: x.cumsum(1), torch.fft.rfft])
def test_float64_sums_whose_squares_are_out_of_range(size, reference):
    x = torch.randn(64, 64, dtype=torch.float64) * size
    assert judge(reference(x), reference, x)
    assert not judge(reference(x) * (1 + 1e-12), reference, x)


def test_a_float64_special_function_may_be_pytorchs_own_error():
    special = pytest.importorskip("scipy.special")
    x = torch.linspace(0.5, 4, 60, dtype=torch.float64)
    right = special.polygamma(1, x.numpy())
    verdict = judge(right, lambda x: x.polygamma(1), x)
    assert verdict.kind == "rounding" or "PyTorch's own float64 polygamma" in verdict.summary
    assert judge(right + 1e-4 * x.numpy(), lambda x: x.polygamma(1), x).kind == "bug"


def test_results_that_are_all_left_over_from_the_number_one():
    x = torch.rand(500) / 8
    assert said(judge(1 - x.cos(), lambda x: 2 * (x / 2).sin() ** 2, x)) == UNSTABLE


def test_an_error_that_a_wrong_factor_foretells_is_not_noise():
    def reference(x, y):
        return x + (x * x + y * y) / 300

    x, y = torch.randn(2, 3000)
    assert judge(x + (x * x + x * y) / 300, reference, (x, y)).kind == "bug"


def test_three_terms_in_another_order():
    a, b = torch.randn(2, 4000)
    c = torch.randn(4000) / 1e4
    assert judge(a + (b + c), lambda a, b, c: a + b + c, (a, b, c)).confidence == "firm"


@pytest.mark.parametrize("length", [1000, 4096])
def test_the_fourier_transform_of_a_tone(length):
    x = (torch.arange(length) * (2 * math.pi * 50 / length)).sin()
    assert judge(torch.fft.rfft, torch.fft.rfft, x)
