"""Rounding that carries a value round a corner, and the orders in which convolutions sum."""

import pytest
import torch
from torch.nn import functional

from closecall import judge

CORNERS = {
    "relu": torch.relu,
    "clamp": lambda y: y.clamp(max=0),
    "hardtanh": lambda y: functional.hardtanh(y, 0, 6),
    "threshold": lambda y: functional.threshold(y, 0, 0),
    "maximum": lambda y: torch.maximum(y, torch.zeros_like(y)),
    "amax": lambda y: torch.stack([y, torch.zeros_like(y)]).amax(0),
}


def near_zero():
    """The arguments of `affine`, which then all but cancels in every other row."""
    x, w, gain, bias = torch.randn(4, 128, 256).bfloat16()
    bias[::2] = (-x.float() * w * gain * (1 + 0.02 * torch.randn(x.shape)))[::2]
    return x, w, gain, bias


def affine(x, w, gain, bias):
    return torch.addcmul(bias, x * w, gain)


@pytest.mark.parametrize("corner", CORNERS.values(), ids=CORNERS)
def test_rounding_may_carry_a_value_round_a_corner(corner):
    def reference(*args):
        return corner(affine(*args))

    args = near_zero()
    verdict = judge(reference(*args), reference, args)
    assert verdict and verdict.evidence["lanes"] == 32, verdict


def lifted(y):
    """The first element that is flat by a wide margin comes out as 0.001."""
    out = y.relu()
    out[tuple((y < -1).nonzero()[0])] = 1e-3
    return out


@pytest.mark.parametrize(
    "faulty",
    [lifted, lambda y: functional.leaky_relu(y, 1e-4), lambda y: functional.threshold(y, 0.05, 0)],
)
def test_a_faulty_relu_still_shows(faulty):
    args = near_zero()
    verdict = judge(faulty(affine(*args)), lambda *args: affine(*args).relu(), args)
    assert verdict.kind in ("bug", "precision-loss"), verdict


def test_a_gross_fault_after_a_relu_needs_no_scouts():
    args = near_zero()
    verdict = judge(2 * affine(*args).relu(), lambda *args: affine(*args).relu(), args)
    assert (verdict.kind, verdict.evidence["lanes"]) == ("bug", 8)


def test_a_convolution_may_sum_tap_by_tap():
    image = 1 + 0.01 * torch.randn(1, 256, 12, 12)
    edge = torch.tensor([1.0, 0.0, -1.0]).view(3, 1) + 0.01 * torch.randn(8, 256, 3, 3)
    patches = functional.unfold(image, 3).view(256, 9, 100)
    total = torch.zeros(8, 100)
    for tap in range(9):
        for channel in range(256):
            total += edge.flatten(2)[:, channel, tap, None] * patches[channel, tap]
    total = total.view(1, 8, 10, 10)
    assert judge(total, functional.conv2d, (image, edge))
    assert not judge(total * 1.01, functional.conv2d, (image, edge))
