"""A wrong gradient is a bug, with its input, its elements and its pattern."""

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, outcome, tampered, variable
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from closecall import assert_gradients, judge_gradients


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (torch.neg, "sign"),
        (lambda grad: 1.01 * grad, "scale"),
        (torch.zeros_like, "zero-gradient"),
        (torch.t, "layout"),
    ],
    ids=["sign", "factor", "zero", "transposed"],
)
def test_the_pattern_and_the_input_are_named(change, cause):
    verdict = judge_gradients(
        lambda a, b: a * tampered(b, change).sin(), (variable(4, 4), variable(4, 4))
    )
    assert outcome(verdict) == ("bug", cause)
    assert verdict.where.output == 1


def test_a_large_gradient_with_no_pattern_is_told_how_far_off_it_is():
    sine = opaque(np.sin, lambda x, grad: grad * (np.cos(x) + 0.01 * np.cos(3 * x)))
    verdict = judge_gradients(sine, variable(2000))
    assert verdict.kind == "bug" and 0.003 < verdict.evidence["relative_error"] < 0.03


def test_a_missing_conjugate():
    square = opaque(np.square, lambda z, grad: 2 * z * grad)
    verdict = judge_gradients(square, variable(6, dtype=torch.complex128))
    assert outcome(verdict) == ("bug", "conjugate")


@pytest.mark.parametrize(
    ("dtype", "is_opaque"), [(torch.float64, True), (torch.float32, True), (torch.bfloat16, False)]
)
def test_one_wrong_entry_among_thousands(dtype, is_opaque):
    factors = torch.ones(3000, dtype=dtype)
    factors[1234] = 2

    def function(x):
        x = tampered(x, lambda grad: grad * factors)
        return opaque(np.sinh, lambda x, grad: grad * np.cosh(x))(x) if is_opaque else x.sinh()

    verdict = judge_gradients(function, variable(3000, dtype=dtype))
    assert outcome(verdict) == ("bug", "element")
    assert verdict.where.ranges == ((1234, 1234),)


def test_a_wrong_parameter_is_named():
    class MeanBias(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + tampered(self.bias, lambda grad: grad / len(x))

    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), MeanBias(4, 4), nn.Tanh())
    verdict = judge_gradients(model, torch.randn(8, 4))
    assert outcome(verdict) == ("bug", "scale")
    assert verdict.where.output == "2.bias"


def test_a_large_output_does_not_drown_a_small_one():
    def function(x):
        return 1e6 * x.sin(), 1e-4 * tampered(x, torch.neg).cos()

    assert judge_gradients(function, variable(6)).kind == "bug"


@pytest.mark.parametrize(
    "modes",
    [("forward",), ("reverse", "forward"), ("reverse", "reverse", "reverse")],
    ids="-".join,
)
def test_a_fault_in_the_highest_order_only(modes):
    def truncated_exp(x):
        base, step = x.detach().exp(), x - x.detach()
        return sum([base, base * step, base * step * step / 2][: len(modes)])

    verdict = judge_gradients(truncated_exp, variable(2), modes=modes)
    assert verdict.kind == "bug"
    assert verdict.evidence["modes"] == list(modes)


def test_a_backward_that_ignores_strides():
    def as_if_contiguous(grad):
        return grad.as_strided(grad.shape, (grad.shape[1], 1))

    verdict = judge_gradients(lambda x: tampered(x.sin(), as_if_contiguous), variable(4, 5))
    assert outcome(verdict) == ("bug", "layout")
    assert "contiguous" in str(verdict)


def test_nan_from_the_branch_not_taken():
    verdict = judge_gradients(lambda x: torch.where(x > 0, x.sqrt(), x), variable(20))
    assert outcome(verdict) == ("bug", "non-finite")


def test_assert_gradients_raises_the_report():
    with pytest.raises(AssertionError, match="closecall: bug, scale"):
        assert_gradients(lambda x: x * x.detach(), variable(4))


def test_detect_fails_a_check_that_is_too_blunt():
    sine, x = opaque(np.sin, lambda x, grad: grad * np.cos(x)), variable(40, dtype=torch.bfloat16)
    assert_gradients(sine, x)
    with pytest.raises(AssertionError, match="detect asks for"):
        assert_gradients(sine, x, detect=1e-4)


class NoisyCosine(TorchDispatchMode):
    """A device whose cosine is up to 20% off, except in float64."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.cos.default and result.dtype != torch.float64:
            result.mul_(1 + 0.2 * torch.arange(result.numel()).square().sin().view_as(result))
        return result


def test_a_branch_that_rounding_could_flip_excuses_no_wrong_kernel():
    def entropy(x):  # Categorical checks that the probabilities add up to 1
        return torch.distributions.Categorical(probs=x.sin().view(-1, 64).softmax(-1)).entropy()

    x = torch.randn(512, requires_grad=True)
    assert judge_gradients(entropy, x)
    with NoisyCosine():
        assert judge_gradients(entropy, x).kind == "bug"
