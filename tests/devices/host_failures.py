"""Tests that fail on the host device, each with the verdict in its name, under the plugin."""

import copy

import stand_ins
import torch
import torch.nn.functional as F
from host_device import DEVICE, Module, capturing, faulty
from torch.testing import assert_close

EXACTLY = {"rtol": 0, "atol": 0}
library = torch.library.Library("vendor", "DEF")
library.define("activation(Tensor x) -> Tensor")
library.impl("activation", F.silu, "CompositeImplicitAutograd")
library.impl("activation", torch.library.fallthrough_kernel, "AutogradPrivateUse1")

torch.manual_seed(0)
X = torch.randn(16, 64)
torch.rand(5, device=DEVICE)
NEXT_DRAW = torch.rand(16, 64, generator=Module.generator.clone_state())


def test_bug_for_the_input_that_the_device_draws_next():
    x = torch.rand(16, 64, device=DEVICE)
    assert_close(x.exp() * (1.01 if x.cpu().equal(NEXT_DRAW) else 1), x.exp())


def test_rounding_in_another_order():
    a = X.repeat(1, 16).to(DEVICE)
    assert_close(sum(part @ part.T for part in a.split(48, 1)), a @ a.T, **EXACTLY)


def test_bug_against_the_cpu():
    with faulty("_softmax"):
        assert_close(X.to(DEVICE).softmax(1).cpu(), X.softmax(1))


def test_bug_in_a_backward_kernel():
    x = X.to(DEVICE).requires_grad_()
    with faulty("tanh_backward"):
        assert_close(torch.autograd.grad(x.tanh().sum(), x)[0].cpu(), 1 - X.tanh() ** 2)


def test_bug_in_the_devices_kernel_for_a_composite_op():
    with faulty("linear"):
        assert_close(F.linear(X.to(DEVICE), X.cos().to(DEVICE)).cpu(), X @ X.cos().T)


def test_bug_in_the_devices_kernel_for_a_custom_op():
    with faulty("vendor::activation"):
        assert_close(torch.ops.vendor.activation(X.to(DEVICE)).cpu(), F.silu(X))


def check_layer(kind, **tolerance):
    layer, x = kind(8, 8), X.view(4, -1, 8)
    assert_close(copy.deepcopy(layer).to(DEVICE)(x.to(DEVICE))[0].cpu(), layer(x)[0], **tolerance)


def test_rounding_in_a_gru():
    check_layer(torch.nn.GRU, **EXACTLY)


def test_rounding_in_an_lstm():
    check_layer(torch.nn.LSTM, **EXACTLY)


def test_bug_in_cudnns_rnn_in_training():
    layer, x, hx = torch.nn.RNN(8, 8), X.view(4, -1, 8), torch.zeros(1, 32, 8)
    weights = [each.detach().to(DEVICE) for each in layer.parameters()]
    options = 1, 8, 0, 1, False, 0.0, True, False, [], None
    with stand_ins.on_the_cpu(_cudnn_rnn=stand_ins.rnn), faulty("_cudnn_rnn"):
        out = torch._cudnn_rnn(x.to(DEVICE), weights, 4, None, hx.to(DEVICE), None, *options)[0]
    assert_close(out.cpu(), layer(x, hx)[0])


def in_a_graph(function):
    x = X.to(DEVICE)
    with capturing():
        out = function(x, torch.empty_like(x)).view(-1)
    return out.view_as(X).cpu()


def test_rounding_in_a_captured_graph():
    assert_close(in_a_graph(lambda x, out: out.copy_(x).exp_().square()), (2 * X).exp(), **EXACTLY)


def test_bug_in_a_captured_graph():
    assert_close(in_a_graph(lambda x, out: out.copy_(x).exp_() * 1.01), X.exp())
