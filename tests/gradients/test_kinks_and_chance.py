"""Inputs that decide nothing, and kernels that differ from run to run."""

import re

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, outcome, tampered, variable

from closecall import judge_gradients


def at(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_kink_is_placed_and_the_offered_input_passes(dtype):
    verdict = judge_gradients(torch.relu, at(1, 0, -1, dtype=dtype))
    assert outcome(verdict) == ("ill-posed", "kink")
    assert verdict.where.ranges == ((1, 1),)
    offered = float(re.search(r"Use (\S+) there", str(verdict))[1])
    assert judge_gradients(torch.relu, at(1, offered, -1, dtype=dtype))


def test_a_tie_is_no_bug_unless_each_side_gets_the_whole_gradient():
    assert judge_gradients(torch.amax, at(1, 3, 3, 2)).kind == "ill-posed"
    greedy = opaque(np.max, lambda x, grad: grad * (x == x.max()))
    assert judge_gradients(greedy, at(1, 3, 3, 2)).kind == "bug"


def test_a_kink_does_not_excuse_a_fault_elsewhere():
    verdict = judge_gradients(lambda x: tampered(x, torch.neg).relu(), at(1, 0, 2))
    assert verdict.kind == "bug"


def test_a_nan_input_decides_nothing():
    assert outcome(judge_gradients(torch.sin, at(1, torch.nan))) == ("ill-posed", "non-finite")


def test_draws_that_ignore_the_seed():
    generator = np.random.default_rng(0)
    verdict = judge_gradients(lambda x: x * torch.from_numpy(generator.random(9)), variable(9))
    assert outcome(verdict) == ("ill-posed", "random")


def test_a_generator_passed_as_an_argument_is_replayed():
    def function(x, generator):
        return x * torch.rand(9, generator=generator)

    assert judge_gradients(function, (variable(9), torch.Generator().manual_seed(1)))


def test_unordered_sums_are_rounding_and_the_tolerance_satisfies_gradcheck():
    generator = np.random.default_rng(0)
    tile = opaque(
        lambda x: np.tile(x, (16, 1)), lambda x, grad: generator.permutation(grad).cumsum(0)[-1]
    )

    def function(x):
        return tile(x).sin() * torch.linspace(0.1, 1, 16, dtype=x.dtype)[:, None]

    x = variable(4)
    verdict = judge_gradients(function, x)
    assert outcome(verdict) == ("rounding", "nondeterministic")
    tolerance = float(re.search(r"nondet_tol=([\d.]+(?:e-?\d+)?)", str(verdict))[1])
    assert tolerance < 1e-12
    assert torch.autograd.gradcheck(function, x, nondet_tol=tolerance, fast_mode=True)


def test_lost_updates_are_a_race():
    generator = np.random.default_rng(0)
    kernel = opaque(np.sin, lambda x, grad: grad * np.cos(x) * (generator.random(len(x)) > 0.05))
    assert outcome(judge_gradients(kernel, variable(100))) == ("bug", "race")
