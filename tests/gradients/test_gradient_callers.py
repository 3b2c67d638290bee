"""The caller's state is left alone, and unusable input is refused in plain words."""

import random

import numpy as np
import pytest
import torch
from gradient_kernels import opaque, variable
from torch import nn

from closecall import InputError, judge_gradients


def test_tensors_grads_buffers_and_generators_are_unchanged():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    x = variable(6, 3, dtype=torch.float32)
    model[1].weight.grad = torch.ones(3, 3)

    def state():
        tensors = [x, model[1].weight.grad, torch.get_rng_state(), *model.state_dict().values()]
        return [t.tolist() for t in tensors], random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    assert judge_gradients(model, x)
    assert state() == before
    assert x.grad is None
    assert model[1].bias.grad is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_with_gradients_switched_off(mode):
    x = variable(3)
    with mode():
        assert judge_gradients(torch.sin, x)
        assert judge_gradients(lambda x: x * x.detach(), x).kind == "bug"
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("function", [torch.sin, lambda x: x * x.detach()], ids=["right", "wrong"])
def test_the_same_verdict_twice(function):
    x = variable(4)
    first = judge_gradients(function, x)
    torch.manual_seed(99)
    assert judge_gradients(function, x).to_dict() == first.to_dict()


def test_a_keyword_argument_is_checked_under_its_name():
    verdict = judge_gradients(lambda x, gain: x * gain.detach(), variable(3), {"gain": variable(3)})
    assert (verdict.kind, verdict.where.output) == ("bug", "gain")


def test_nothing_requires_grad():
    with pytest.raises(InputError, match="nothing requires grad"):
        judge_gradients(torch.sin, torch.ones(3))


@pytest.mark.parametrize(
    ("function", "modes", "message"),
    [
        (lambda x: x[7], ("reverse",), "raised IndexError"),
        (torch.argmax, ("reverse",), "no floating-point tensor"),
        (opaque(np.sin, None), ("forward",), "no derivative in forward mode"),
        (torch.sin, ("backward",), "modes"),
        (torch.sin, (), "modes"),
    ],
    ids=["raises", "integer output", "no jvp", "unknown mode", "no mode"],
)
def test_unusable_input(function, modes, message):
    with pytest.raises(InputError, match=message):
        judge_gradients(function, variable(3), modes=modes)
