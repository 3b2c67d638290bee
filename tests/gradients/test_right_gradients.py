"""Right gradients pass, and the pass is sharp."""

from itertools import product

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, outcome, variable
from torch import nn
from torch.nn import functional

from closecall import judge_gradients

MIXES = [mix for order in (1, 2, 3) for mix in product(("reverse", "forward"), repeat=order)]
SHARPNESS = {
    torch.float64: 1e-8,
    torch.complex128: 1e-8,
    torch.float32: 1e-3,
    torch.complex64: 1e-3,
    torch.float16: 0.05,
    torch.bfloat16: 0.3,
}


@pytest.mark.parametrize("modes", MIXES, ids="-".join)
def test_every_mix_of_modes(modes):
    verdict = judge_gradients(lambda x: x.sin() * x.sum(), variable(3), modes=modes)
    assert outcome(verdict) == ("rounding", None)
    assert verdict.resolution < 1e-8


@pytest.mark.parametrize("dtype", SHARPNESS, ids=str)
@pytest.mark.parametrize(
    "function",
    [torch.sinh, opaque(np.sinh, lambda x, grad: grad * np.cosh(x).conj())],
    ids=["torch", "opaque"],
)
def test_every_dtype(function, dtype):
    verdict = judge_gradients(function, variable(40, dtype=dtype))
    assert outcome(verdict) == ("rounding", None)
    assert verdict.resolution < SHARPNESS[dtype]


@pytest.mark.parametrize(
    ("build", "shape", "dtype"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
            (3, 2, 6, 6),
            torch.float32,
        ),
        (lambda: nn.LSTM(3, 4), (3, 2, 3), torch.float64),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), (4, 2, 8), torch.float64),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), (4, 8), torch.bfloat16),
    ],
    ids=["batch norm", "lstm", "attention with dropout", "layer norm"],
)
def test_modules(build, shape, dtype):
    assert judge_gradients(build().to(dtype), variable(*shape, dtype=dtype))


def test_tied_weights_with_integer_inputs():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    assert judge_gradients(model, torch.tensor([1, 1, 5]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mul_(3).sin_(),
        lambda x: x.to_sparse(),
        lambda x: {"value": x.exp(), "index": x.argmax()},
        lambda x: x.masked_fill(torch.eye(4, dtype=torch.bool), -torch.inf).log_softmax(1),
        lambda x: (1000 * x).sin(),
        lambda x: torch.fft.rfft(x),
        lambda x: functional.dropout(x.sin()),
        lambda x: functional.rrelu(x, training=True),
        torch.floor,
    ],
    ids=["in place", "sparse", "dict", "mask", "fast wave", "fft", "dropout", "rrelu", "floor"],
)
def test_awkward_functions(function):
    assert outcome(judge_gradients(function, variable(4, 4))) == ("rounding", None)


def test_an_empty_tensor_alone_and_beside_another():
    assert judge_gradients(torch.sin, variable(0, 3))
    assert judge_gradients(lambda x, bias: x.sum(0) + bias, (variable(0, 3), variable(3)))


def test_a_sparse_input():
    matrix = torch.randn(4, 4, dtype=torch.float64).relu().to_sparse().requires_grad_()
    assert judge_gradients(torch.sparse.mm, (matrix, variable(4, 3)))


def test_inputs_far_from_one():
    assert judge_gradients(torch.log, (1e-20 * torch.rand(20)).requires_grad_())


def test_a_custom_op_to_the_second_order():
    @torch.library.custom_op("gradient_tests::sinh", mutates_args=(), schema="(Tensor x) -> Tensor")
    def sinh(x):
        return torch.from_numpy(np.sinh(x.numpy(force=True)))

    sinh.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0].cosh(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert judge_gradients(sinh, variable(5), modes=("reverse", "reverse"))


def test_a_pass_costs_no_more_calls_for_a_larger_input():
    def calls(size):
        seen = []
        assert judge_gradients(lambda x: seen.append(None) or x.sin(), variable(size))
        return len(seen)

    assert calls(10_000) <= 1.25 * calls(10)
