"""A sum that has stopped growing looks like a wrong factor, and is a narrow accumulator."""

import pytest
import torch
import torch.nn.functional as F

import closecall

PLACES = torch.arange(3000) % 3


def looped(rows):
    total = torch.zeros(len(rows), dtype=rows.dtype)
    for column in rows.unbind(1):
        total = total + column
    return total


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (
            lambda x: x.new_zeros(3).float().index_put((PLACES,), x.float(), True).to(x.dtype),
            lambda x: looped(x.view(-1, 3).T),
        ),
        (
            lambda x: F.avg_pool2d(x.view(3, 20, 50), (20, 50)).flatten(),
            lambda x: looped(x.view(3, -1)) / 1000,
        ),
    ],
    ids=["index_put", "avg_pool2d"],
)
def test_a_stagnant_sum_is_a_precision_loss(reference, kernel):
    x = (torch.rand(3000) + 0.5).bfloat16()
    verdict = closecall.judge(kernel(x), reference, x)
    assert (verdict.kind, verdict.cause) == ("precision-loss", "bfloat16"), verdict
    assert verdict.evidence["place"] == "accumulator"


def test_a_wrong_factor_on_a_pool_is_still_a_bug():
    x = (torch.rand(3, 20, 50) + 0.5).bfloat16()
    pool = torch.nn.AvgPool2d((20, 50))
    assert closecall.judge(pool(x) * 0.8, pool, x).kind == "bug"
