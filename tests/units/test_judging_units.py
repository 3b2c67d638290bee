"""Products from simulated matrix units: correct ones are no bug, and faults do not hide in them."""

import pytest
import torch
import torch.nn.functional as F
from scoring.instructions import BF16, BY_NAME, E4M3, F16, F32, operands

from closecall import Precision, judge

HOPPER8, AMPERE, TF32 = (
    BY_NAME[name] for name in ("hopper-float8_e4m3fn", "ampere-float16", "ampere-tf32")
)


def judged(output, a, b, precision=None):
    def reference(a, b):
        return (a.float() @ b.float()).to(output.dtype)

    return judge(output, reference, (a, b), precision=precision)


def said(verdict):
    return verdict.kind, verdict.cause


@pytest.mark.parametrize(
    ("name", "kind", "depth", "how", "cause", "contract"),
    [
        ("volta-float16", "positive", 64, {}, "matrix-unit", "volta"),
        ("hopper-bfloat16", "positive", 1024, {}, "matrix-unit", "hopper"),
        ("hopper-float8_e4m3fn", "positive", 2048, {}, "matrix-unit", "hopper"),
        ("ada-float8_e4m3fn", "normal", 512, {"run": 128}, "matrix-unit", "ada"),
        ("ampere-tf32", "positive", 256, {"passes": 3}, "tf32x3", "tf32x3+ampere"),
        ("cdna2-float16", "tiny", 64, {}, "flush-to-zero", "cdna2"),
        ("cdna2-bfloat16", "tiny", 64, {}, "flush-to-zero", "cdna2"),
    ],
)
def test_a_unit_is_named_with_the_contract_that_fits(name, kind, depth, how, cause, contract):
    a, b = operands(kind, BY_NAME[name].dtype, depth)
    output = BY_NAME[name](a, b, **how)
    verdict = judged(output, a, b)
    assert (*said(verdict), verdict.confidence) == ("precision-loss", cause, "firm"), verdict
    assert f"precision={contract!r}" in str(verdict)
    assert judged(output, a, b, contract)


@pytest.mark.parametrize("kind", ["normal", "positive"])
def test_an_order_that_is_not_replayed_is_only_likely(kind):
    a, b = operands(kind, E4M3, 512)
    output = HOPPER8(a.float().flip(1), b.float().flip(0))
    verdict = judged(output, a, b)
    assert (*said(verdict), verdict.confidence) == ("precision-loss", "matrix-unit", "likely")
    assert judged(output, a, b, "hopper")


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_one_chip_is_not_allowed_the_loss_of_another(dtype):
    a, b = operands("positive", E4M3, 512)
    verdict = judged(HOPPER8(a, b).to(dtype), a, b, "cuda+blackwell")
    assert said(verdict) == ("precision-loss", "matrix-unit"), verdict
    assert "precision='cuda+hopper'" in str(verdict)


@pytest.mark.parametrize("precision", [None, "cuda", "hopper"])
@pytest.mark.parametrize("run", [None, 128])
@pytest.mark.parametrize(("factor", "lost", "cause"), [(0.98, 0, "scale"), (1, 8, "tail")])
def test_a_fault_smaller_than_the_units_own_loss_is_found(precision, run, factor, lost, cause):
    a, b = operands("positive", E4M3, 2048)
    output = HOPPER8(a[:, : 2048 - lost], b[: 2048 - lost], run=run) * factor
    assert said(judged(output, a, b, precision)) == ("bug", cause)


@pytest.mark.parametrize("precision", [None, "hopper"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_loss_that_looks_like_a_lost_tail_is_no_bug(precision, dtype):
    a, b = operands("positive", F32, 1024)
    a, b = ((a[:, :1] + 1) * torch.linspace(0, 6.28, 1024).sin()).to(E4M3), b.to(E4M3)
    verdict = judged(HOPPER8(a, b).to(dtype), a, b, precision)
    assert verdict.kind == ("rounding" if precision else "precision-loss"), verdict


@pytest.mark.slow
def test_a_large_product_is_replayed_in_a_corner():
    a, b = operands("positive", E4M3, 1024, lines=192)
    output = HOPPER8(a, b)
    assert judged(output, a, b).confidence == "firm"
    assert judged(output, a, b, "hopper")
    assert said(judged(output * 1.01, a, b, "hopper")) == ("bug", "scale")


def test_a_reference_may_scale_its_float8_operands_first():
    a, b = operands("positive", E4M3, 1024)
    scales = torch.rand(16, 1) + 0.5, torch.tensor(0.3)

    def reference(a, b, left, right):
        return (a.float() * left) @ (b.float() * right)

    output, args = HOPPER8(a, b) * scales[0] * scales[1], (a, b, *scales)
    assert said(judge(output, reference, args)) == ("precision-loss", "matrix-unit")
    assert judge(output, reference, args, precision="hopper")


@pytest.mark.parametrize("name", ["volta-float16", "hopper-float16", "hopper-float8_e4m3fn"])
@pytest.mark.parametrize("depth", [64, 512])
@pytest.mark.parametrize("precision", [None, "cuda"])
def test_a_float16_accumulator_is_not_taken_for_split_k(name, depth, precision):
    a, b = operands("normal", BY_NAME[name].dtype, depth)
    verdict = judged(BY_NAME[name].with_float16_sum(a, b), a, b, precision)
    assert said(verdict) == ("precision-loss", "float16"), verdict


@pytest.mark.parametrize("depth", [64, 256, 2048])
@pytest.mark.parametrize("kind", ["normal", "positive"])
def test_split_k_in_16_bits_on_a_unit_is_allowed_by_cuda(depth, kind):
    a, b = operands(kind, F16, depth)
    splits = min(8, depth // 32)
    parts = map(AMPERE, a.chunk(splits, 1), b.chunk(splits))
    assert judged(sum(part.half() for part in parts), a, b, "cuda+ampere")


def test_a_unit_that_leaves_no_digit_is_a_loss_under_its_own_contract():
    a, b = operands("positive", E4M3, 16384, lines=8)
    assert said(judged(HOPPER8(a, b), a, b, "hopper")) == ("precision-loss", "matrix-unit")


@pytest.mark.slow
def test_one_pass_over_a_long_sum_is_not_taken_for_three():
    a, b = operands("positive", F32, 65536, lines=8)
    assert said(judged(TF32(a, b), a, b)) == ("precision-loss", "tf32")


def test_a_chip_without_tf32_is_not_allowed_it():
    a, b = operands("normal", F32, 64)
    assert judged(TF32(a, b), a, b, "tf32+ampere")
    assert not judged(TF32(a, b), a, b, "tf32+volta")


def test_cuda_allows_three_passes_in_attention_alone():
    q, k, v = torch.randn(3, 1, 1, 128, 32)
    weights = (TF32(q, k.mT, passes=3) * 32**-0.5).softmax(-1)
    output, args = TF32(weights, v + 1, passes=3), (q, k, v + 1)
    assert judge(output, F.scaled_dot_product_attention, args, precision="cuda")
    assert judge(output, F.scaled_dot_product_attention, args).kind != "bug"
    a, b = operands("positive", F32, 256)
    assert said(judged(TF32(a, b, passes=3), a, b, "cuda")) == ("precision-loss", "tf32x3")


def test_products_that_are_flushed_keep_a_contract_that_flushes():
    a, b = operands("tiny", BF16, 64)
    output = BY_NAME["cdna2-bfloat16"](a, b)
    assert judged(output, a, b, Precision(flush_to_zero=True))
    assert judged(output * 64, a, b, "cdna2").kind == "bug"
