"""A narrow step is lost precision, and the report says in which pass."""

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, outcome, variable

from closecall import judge_gradients


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize(
    ("narrow", "dtype"),
    [("float32", torch.float64), ("float16", torch.float32), ("bfloat16", torch.float32)],
)
def test_a_narrow_step_in_an_opaque_kernel(side, narrow, dtype):
    def rounded(array, where):
        step = getattr(torch, narrow) if where == side else dtype
        return torch.from_numpy(array).to(step).to(dtype).numpy()

    kernel = opaque(
        lambda x: rounded(np.sinh(x), "forward"),
        lambda x, grad: rounded(grad * np.cosh(x), "backward"),
    )
    verdict = judge_gradients(kernel, variable(50, dtype=dtype))
    assert outcome(verdict) == ("precision-loss", narrow)
    assert f"{side} pass" in verdict.summary


def test_a_narrow_forward_does_not_excuse_a_wrong_backward():
    kernel = opaque(lambda x: np.sinh(x).astype("f4"), lambda x, grad: 1.05 * grad * np.cosh(x))
    assert outcome(judge_gradients(kernel, variable(20))) == ("bug", "scale")


def test_a_cast_is_placed():
    def function(x):
        return x.bfloat16().sin().float()

    x = variable(50, dtype=torch.float32)
    verdict = judge_gradients(function, x)
    assert outcome(verdict) == ("precision-loss", "bfloat16")
    assert verdict.where.file == __file__


def test_a_module_under_the_callers_autocast():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    with torch.autocast("cpu", torch.bfloat16):
        assert judge_gradients(model, torch.randn(4, 8))
