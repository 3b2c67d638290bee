"""Where terms cancel, a smooth function moves in stairs. Those are neither kinks nor faults."""

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, outcome, tampered, variable
from torch.nn import functional

from closecall import judge_gradients

each_dtype = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)


def ramp(first, last, count, dtype):
    return torch.linspace(first, last, count, dtype=dtype, requires_grad=True)


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


gated = opaque(
    lambda x: x * (1 + np.tanh(2 * x)),
    lambda x, grad: grad * (1 + np.tanh(2 * x) + 2 * x * (1 - np.tanh(2 * x) ** 2)),
)


@each_dtype
@pytest.mark.parametrize(
    ("function", "first", "last", "count"),
    [
        (functional.gelu, -19, 19, 401),
        (tanh_gelu, -10, -4, 61),
        (torch.special.ndtr, -19, 19, 401),
        (gated, -12, 12, 601),
        (lambda x: 1 - x.cos(), -1e-3, 1e-3, 41),
        (lambda x: x**3, -1, 1, 21),
    ],
    ids=["gelu", "only the tail", "ndtr", "opaque", "near a minimum", "cube"],
)
def test_a_smooth_function_passes(function, first, last, count, dtype):
    verdict = judge_gradients(function, ramp(first, last, count, dtype))
    assert outcome(verdict) == ("rounding", None), verdict


def test_a_jump_that_the_dtype_cannot_show_is_no_kink():
    assert judge_gradients(functional.softplus, ramp(-20, 20, 41, torch.float32))


@each_dtype
@pytest.mark.parametrize(
    "rough", [torch.relu, torch.sign, lambda x: 1e-3 * x.abs()], ids=["relu", "sign", "slight"]
)
def test_a_true_kink_is_found_among_stairs(rough, dtype):
    verdict = judge_gradients(lambda x: (functional.gelu(x), rough(x)), ramp(-8, 8, 129, dtype))
    assert outcome(verdict) == ("ill-posed", "kink")
    assert verdict.where.ranges == ((64, 64),)


@each_dtype
def test_stairs_excuse_no_gradient_that_drops_the_tail(dtype):
    x = ramp(-9, 9, 181, dtype)
    is_kept = x.detach() > -3
    assert judge_gradients(lambda x: tanh_gelu(tampered(x, is_kept.mul)), x).kind == "bug"


@pytest.mark.parametrize(("size", "dtype"), [(1e-6, torch.float32), (1e-20, torch.float64)])
def test_the_kinks_of_a_small_function_are_no_stairs(size, dtype):
    leaking = opaque(lambda x: size * x.clip(0), lambda x, g: size * g * np.where(x > 0, 1, 0.05))
    assert judge_gradients(leaking, variable(1000, dtype=dtype)).kind == "bug"


@each_dtype
def test_a_tail_that_has_cancelled_to_zero_is_no_bug(dtype):
    verdict = judge_gradients(torch.special.ndtr, ramp(-40, -20, 50, dtype), seed=1)
    assert verdict.kind == "undecided"
