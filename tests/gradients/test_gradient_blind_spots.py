"""Faults that are easy to pass, and right gradients that are easy to fail."""

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, outcome, tampered, variable

from closecall import InputError, Precision, judge_gradients


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_zero_gradient_under_blunt_differences_is_no_pass(dtype):
    kernel = opaque(lambda x: np.log(np.exp(x).sum()), lambda x, grad: 0 * x)
    assert not judge_gradients(kernel, variable(4000, dtype=dtype))


def test_a_dropped_last_row_in_bfloat16():
    kernel = opaque(np.sin, lambda x, grad: grad * np.cos(x) * (np.arange(33) < 32)[:, None])
    assert judge_gradients(kernel, variable(33, 64, dtype=torch.bfloat16)).kind == "bug"


@pytest.mark.parametrize("is_trusted", [lambda g: g.stride(1) == 1, lambda g: g.T.is_contiguous()])
def test_padded_and_transposed_incoming_gradients(is_trusted):
    def change(grad):
        return grad.as_strided(grad.shape, (5, 1)) if is_trusted(grad) else grad.contiguous()

    verdict = judge_gradients(lambda x: tampered(x, change), variable(4, 5))
    assert outcome(verdict) == ("bug", "layout")


def test_an_empty_batch_must_give_a_zero_weight_gradient():
    args = variable(0, 3), variable(3)
    assert judge_gradients(lambda x, w: x * tampered(w, lambda g: g + 7), args).kind == "bug"


def test_a_float32_input_does_not_excuse_a_float32_step_elsewhere():
    args = variable(16), variable(3, dtype=torch.float32)
    verdict = judge_gradients(lambda x, y: (x.float().sin().double(), y.sin()), args)
    assert outcome(verdict) == ("precision-loss", "float32")


def test_a_backward_that_only_adds_in_any_order():
    generator = np.random.default_rng(0)
    tile = opaque(
        lambda x: np.tile(x, (64, 1)), lambda x, grad: generator.permutation(grad).cumsum(0)[-1]
    )
    assert outcome(judge_gradients(tile, variable(8))) == ("rounding", "nondeterministic")


def test_the_advised_contract_allows_the_cast():
    x, contract = variable(50, dtype=torch.float32), Precision(intermediates="bfloat16")
    assert judge_gradients(lambda x: x.bfloat16().sin().float(), x, precision=contract)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_pole_nearby_is_no_bug(seed):
    torch.manual_seed(seed)
    tan = opaque(np.tan, lambda x, grad: grad / np.cos(x) ** 2)
    assert judge_gradients(tan, variable(200, dtype=torch.bfloat16)).kind != "bug"


def test_a_lazy_module_is_refused():
    with pytest.raises(InputError, match="lazy"):
        judge_gradients(torch.nn.LazyLinear(3), torch.ones(2, 4))


def test_outputs_that_are_nearly_zero_do_not_hide_the_large_ones():
    sizes = torch.tensor([1.0] + [1e-40] * 20, dtype=torch.float64)
    factors = torch.tensor([1.01] + [1.0] * 20, dtype=torch.float64)
    verdict = judge_gradients(lambda x: tampered(x, factors.mul).sin() * sizes, variable(21))
    assert verdict.kind == "bug"


def test_a_tail_that_cancels_is_no_wrong_gradient():
    x = torch.tensor(-7.27, dtype=torch.float64, requires_grad=True)
    assert judge_gradients(lambda x: 1 + (x / 2**0.5).erf(), x).kind == "rounding"
