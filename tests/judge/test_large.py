"""Large inputs are judged in chunks and by a quicker path, which must miss nothing."""

import pytest
import torch
import torch.nn.functional as F

from closecall import judge
from closecall._analysis.measure import bottlenecks

ROWS, WIDTH = 2048, 2304


def layer_norm(x, eps=1e-5):
    return F.layer_norm(x, (WIDTH,), eps=eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_tile_of_a_product_lacks_one_term(dtype):
    a, b = torch.randn(512, 256).to(dtype), torch.randn(256, 512).to(dtype)
    actual = a.float() @ b.float()
    assert judge(actual.to(dtype), torch.mm, (a, b))
    actual[64:96, 128:160] = a[64:96, :-1].float() @ b[:-1, 128:160].float()
    verdict = judge(actual.to(dtype), torch.mm, (a, b))
    assert (verdict.cause, verdict.where.ranges) == ("block", ((64, 95), (128, 159)))


def test_the_last_of_millions_of_elements():
    x = torch.randn(ROWS, WIDTH)
    actual = layer_norm(x)
    assert judge(actual, layer_norm, x)
    actual[-1, -1] += 1e-3
    verdict = judge(actual, layer_norm, x)
    assert verdict.kind == "bug"
    assert verdict.where.ranges == ((ROWS - 1, ROWS - 1), (WIDTH - 1, WIDTH - 1))


def test_a_slightly_wrong_epsilon():
    x = torch.randn(ROWS, WIDTH)
    assert judge(layer_norm(x, eps=1e-6), layer_norm, x).kind == "bug"


def test_attention_that_forgets_its_first_key():
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    args = tuple(torch.randn(3, 1, 4, 512, 64))
    mask = torch.ones(512, 512).tril().bool()
    assert judge(F.scaled_dot_product_attention(*args, mask), causal, args)
    mask[256:, 0] = False
    verdict = judge(F.scaled_dot_product_attention(*args, mask), causal, args)
    assert (verdict.kind, verdict.where.ranges[2]) == ("bug", (256, 511))


def test_a_statistic_that_every_chunk_needs_is_worked_out_first(monkeypatch):
    monkeypatch.setattr(bottlenecks, "_HUGE_WORK", 2**22)
    stand_ins = []
    original = bottlenecks._stand_in
    monkeypatch.setattr(bottlenecks, "_stand_in", lambda *a: stand_ins.append(a) or original(*a))

    def weight_gradient(x, grad):
        return (grad * x * x.square().mean(-1, keepdim=True).rsqrt()).sum(0)

    args = tuple(torch.rand(2, 1024, 2048))
    actual = weight_gradient(*(each.flip(0) for each in args))
    verdict = judge(actual, weight_gradient, args)
    assert verdict and verdict.resolution < 1e-5 and stand_ins
    actual[128:256] *= 1.001
    assert judge(actual, weight_gradient, args).where.ranges == ((128, 255),)


def test_no_stray_from_a_later_block_hides_a_tile():
    """One lane may show next to no noise in the few elements that have cancelled most."""
    torch.manual_seed(0)
    a, b = torch.randn(6000, 256), torch.randn(256, 4000)
    actual = a @ b
    actual[:32, 64:128] += 1
    verdict = judge(actual, torch.mm, (a, b))
    assert (verdict.where.ranges, verdict.evidence["mismatched"]) == (((0, 31), (64, 127)), 2048)
