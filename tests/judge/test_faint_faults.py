"""Faults inside the envelope show in an average, and rounding that leans one way is no fault."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from closecall import judge


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight


def kernel(x, weight, *, per_term=None, eps=1e-5, stored=()):
    """RMS norm in float32, but for the steps that are named in `stored`."""

    def step(name, value):
        return value.to(x.dtype).float() if name in stored else value

    wide = x.float()
    square = step("mean", wide.square().sum(-1, keepdim=True) * (per_term or 1 / x.shape[-1]))
    scale = step("scale", step("mean", square + eps).rsqrt())
    return (step("normed", wide * scale) * weight).to(x.dtype)


def inputs(rows, width, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(rows, width) * scale).to(dtype), (1 + torch.randn(width) / 4).to(dtype)


def plain_loop(x):
    return torch.from_numpy(np.add.accumulate(x.numpy(), -1)[:, -1])


def truncated(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize(("stored", "confidence"), [((), "firm"), (("normed", "scale"), "likely")])
def test_a_count_that_is_off_by_one(stored, confidence):
    args = inputs(128, 256)
    verdict = judge(kernel(*args, per_term=1 / 255, stored=stored), rms_norm, args)
    assert (verdict.kind, verdict.cause, verdict.confidence) == ("bug", "scale", confidence)
    assert "divides by 255 where the reference divides by 256" in verdict.summary
    assert verdict.where.op == "mean"


@pytest.mark.parametrize(("eps", "words"), [(1e-6, "about 1e-6"), (0, "missing"), (1e-4, "0.0001")])
def test_another_epsilon(eps, words):
    args = inputs(64, 256, torch.float16, scale=0.1 if eps < 1e-5 else 0.4)
    verdict = judge(kernel(*args, eps=eps), rms_norm, args)
    assert (verdict.kind, verdict.cause, verdict.confidence) == ("bug", "offset", "firm")
    assert words in verdict.summary


def test_a_large_output_is_searched_in_its_first_rows():
    args = inputs(4096, 256)
    assert "divides by 255" in judge(kernel(*args, per_term=1 / 255), rms_norm, args).summary


def test_a_lost_tail_under_half_an_ulp():
    a, b = torch.rand(32, 4100).bfloat16(), torch.rand(4100, 32).bfloat16()
    verdict = judge((a[:, :4096].float() @ b[:4096].float()).bfloat16(), torch.mm, (a, b))
    assert (verdict.kind, verdict.cause, verdict.confidence) == ("bug", "tail", "firm")
    assert "last 4 terms" in verdict.summary


@pytest.mark.parametrize("contract", ["tf32", "cuda+tf32"])
@pytest.mark.parametrize(("form", "kind"), [("tanh", "bug"), ("none", "rounding")])
def test_the_form_of_gelu_under_tf32(form, kind, contract):
    args = torch.randn(64, 64), torch.randn(64, 256) / 8, torch.randn(256, 64) / 16
    x, up, down = map(truncated, args)
    actual = truncated(F.gelu(x @ up, approximate=form)) @ down
    verdict = judge(actual, lambda x, up, down: F.gelu(x @ up) @ down, args, precision=contract)
    assert verdict.kind == kind
    assert verdict or verdict.cause == "formula"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_narrow_terms_under_the_noise_of_a_plain_loop(dtype):
    x = torch.rand(16, 32768)
    verdict = judge(plain_loop(x.to(dtype).float()), lambda x: x.sum(-1), x)
    due = ("precision-loss", "float16") if dtype is torch.float16 else ("rounding", None)
    assert (verdict.kind, verdict.cause) == due


def test_a_rounded_reciprocal_is_no_wrong_count():
    args, per_term = inputs(128, 255), float(torch.tensor(1 / 255).bfloat16())
    assert 1 / per_term == pytest.approx(254, abs=0.02)
    assert judge(kernel(*args, per_term=per_term), rms_norm, args)


def test_an_epsilon_that_a_stored_mean_absorbs_is_not_missing():
    args = inputs(512, 64, scale=0.08)
    assert judge(kernel(*args, stored=("mean",)), rms_norm, args)


def test_one_rounded_statistic_is_no_wrong_count():
    """The root is rounded, which is no step of the reference, and by just what N - 1 gives."""
    _, weight = inputs(1, 512)
    x = (F.normalize(torch.randn(1, 512)) * 512**0.5 * (1 - 1 / 1024)).bfloat16()
    root = (x.float().square().mean() + 1e-5).sqrt()
    assert root.bfloat16() / root - 1 == pytest.approx(1 / 1024, rel=0.15)
    assert judge((x.float() / root.bfloat16() * weight).bfloat16(), rms_norm, (x, weight))


def test_a_sum_that_is_rounded_toward_zero_has_no_wrong_count():
    """Tensor cores lose 0.4u in each block of 16, which for this depth is one term in all."""
    depth = 26_000
    a, b = torch.rand(32, depth).half(), torch.rand(depth, 32).half()
    actual = (a.double() @ b.double() * (1 - 0.4 / 16 * 2**-24 * depth) / depth).half()

    def mean_product(a, b):
        return a @ b / depth

    assert judge(actual, mean_product, (a, b), precision="cuda")
    assert judge(actual, mean_product, (a, b)).kind != "rounding"


def test_an_output_in_a_wider_dtype_is_searched_too():
    x, weight = inputs(128, 256)
    actual = kernel(x.float(), weight.float(), per_term=1 / 255)
    assert "divides by 255" in judge(actual, rms_norm, (x, weight)).summary
