"""A fault is blamed on its own module, op and line, and on nothing after it."""

import copy
import linecache

import pytest
import torch
import torch.nn.functional as F
from small_models import (
    Model,
    Residual,
    blamed,
    changed,
    forward,
    gelu_slope,
    gelu_with_backward,
    hook,
    numpy_linear,
)
from torch import nn

import closecall


def line_of(verdict):
    return linecache.getline(verdict.where.file, verdict.where.line)


def damped_residual(block, x, cache=None):
    x = x + block.attention(block.norm(x), cache=cache)[0] * 0.999
    return x + block.down(block.act(block.up(x)))


def through_half(linear, x):
    x = x.half().float()
    return F.linear(x, linear.weight, linear.bias)


def bad_tile(y):
    y[:, 4:8, 8:16] = 0


def nudge_weight(linear):
    linear.weight.data[3] *= 1.01


FORWARD = {
    "replaced": ("blocks.0.act", lambda _: nn.GELU("tanh"), "bug", "gelu"),
    "attribute": ("blocks.1.attention", lambda m: setattr(m, "scale", 0.251), "bug", "mul"),
    "hook": ("blocks.0.up", hook(lambda y: y * 1.001), "bug", "mul"),
    "in place": ("blocks.1.up", hook(bad_tile), "bug", None),
    "parent": ("blocks.0", forward(damped_residual), "bug", "mul"),
    "weights": ("blocks.0.down", nudge_weight, "bug", "addmm"),
    "numpy": ("blocks.1.down", numpy_linear(1.002), "bug", "a kernel outside PyTorch"),
    "cast": ("blocks.0.up", forward(through_half), "precision-loss", "_to_copy"),
    "wrapped": ("blocks.0.attention.qkv", lambda m: nn.Sequential(m, nn.Tanh()), "bug", "tanh"),
    "nan": ("blocks.0.norm", hook(torch.log), "bug", "log"),
}


@pytest.mark.parametrize(("name", "plant", "kind", "op"), FORWARD.values(), ids=FORWARD)
def test_a_forward_fault_is_the_only_culprit(name, plant, kind, op):
    model = Model()
    verdict = closecall.locate(changed(model, name, plant), model, torch.randn(1, 8, 16))
    assert (verdict.kind, verdict.where.module, blamed(verdict)) == (kind, name, [name])
    assert op in (None, verdict.where.op)
    assert line_of(verdict)


def test_the_line_is_that_of_the_fault():
    model = Model(1)
    actual = changed(model, "blocks.0", forward(damped_residual))
    assert "0.999" in line_of(closecall.locate(actual, model, torch.randn(1, 8, 16)))


BACKWARD = {
    "slope": (gelu_with_backward(lambda x: gelu_slope(x) * 1.01), "scale"),
    "detached": (forward(lambda _, x: F.gelu(x).detach()), "zero-gradient"),
}


@pytest.mark.parametrize(("plant", "cause"), BACKWARD.values(), ids=BACKWARD)
def test_a_wrong_backward_is_found_unasked(plant, cause):
    model = Model()
    with torch.inference_mode():
        x = torch.randn(1, 8, 16)
    actual = changed(model, "blocks.1.act", plant)
    with torch.no_grad():
        verdict = closecall.locate(actual, model, x)
    assert (verdict.kind, verdict.cause, blamed(verdict)) == ("bug", cause, ["blocks.1.act"])
    assert "the backward pass" in str(verdict)


def test_the_line_of_a_wrong_backward_is_in_its_own_module():
    def halved(_, x):
        slope = x * 0.5 + x.detach() * 0.5
        return F.gelu(slope)

    model = Model(1)
    verdict = closecall.locate(
        changed(model, "blocks.0.act", forward(halved)), model, torch.randn(1, 8, 16)
    )
    assert "slope = " in line_of(verdict)


def test_a_wrong_weight_gradient_is_found():
    def spoiled(linear, x):
        weight = linear.weight * 2 - linear.weight.detach()
        return F.linear(x, weight, linear.bias)

    model = Model(1)
    actual = changed(model, "blocks.0.up", forward(spoiled))
    verdict = closecall.locate(actual, model, torch.randn(1, 8, 16))
    assert blamed(verdict) == ["blocks.0.up"]
    assert verdict.evidence["gradient_of"] == "blocks.0.up.weight"


def test_every_culprit_is_listed_in_order_with_the_layers():
    model = Model()
    actual = changed(model, "blocks.1.down", hook(lambda y: y + 0.01))
    actual = changed(actual, "blocks.0.norm", lambda norm: setattr(norm, "eps", 1e-3))
    actual = changed(actual, "blocks.0.act", gelu_with_backward(torch.sigmoid))
    verdict = closecall.locate(actual, model, torch.randn(1, 8, 16))
    assert blamed(verdict) == ["blocks.0.norm", "blocks.1.down", "blocks.0.act"]
    layer = next(each for each in verdict.evidence["layers"] if each["module"] == "blocks.1.up")
    assert layer["own_error"] < 1e-6 < layer["total_error"]
    assert all(name in str(verdict) for name in blamed(verdict))


def test_a_fault_far_below_bfloat16_rounding_is_seen():
    model = Model().bfloat16()
    actual = changed(model, "blocks.1.attention", lambda m: setattr(m, "scale", 0.251))
    verdict = closecall.locate(actual, model, torch.randn(1, 8, 16).bfloat16())
    assert blamed(verdict) == ["blocks.1.attention"]
    assert verdict.evidence["gap"] < 2**-9


def test_a_wrong_epsilon_that_changes_no_bit_is_seen():
    model, x = nn.Sequential(nn.LayerNorm(16)).bfloat16(), torch.randn(2, 16).bfloat16()
    actual = changed(model, "0", lambda norm: setattr(norm, "eps", 1e-6))
    assert actual(x).equal(model(x))
    assert blamed(closecall.locate(actual, model, x)) == ["0"]


def test_only_the_wrong_call_of_a_shared_module_is_named():
    model = Residual().eval()
    actual = changed(model, "relu", hook(lambda y: y.clamp(max=4)))
    actual.first[1].weight.data *= 0.1
    model.first[1].weight.data *= 0.1
    verdict = closecall.locate(actual, model, torch.randn(1, 4, 8, 8))
    assert (blamed(verdict), verdict.evidence["call"]) == (["relu"], 2)


def test_a_module_that_overwrites_its_input_is_blamed_and_not_its_parent():
    model = Residual().eval()
    actual = changed(model, "before", lambda _: nn.ReLU(inplace=True))
    verdict = closecall.locate(actual, model, torch.randn(1, 4, 8, 8))
    assert (verdict.cause, blamed(verdict)) == ("overwrite", ["before"])


def test_a_wrong_shape_is_blamed_where_it_starts():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    actual = changed(model, "0", lambda conv: setattr(conv, "padding", (0, 0)))
    verdict = closecall.locate(actual, model, torch.randn(1, 2, 8, 8))
    assert (verdict.cause, blamed(verdict)) == ("shape", ["0"])


def test_plain_functions_are_taken_op_by_op():
    def reference(x, w):
        return torch.sigmoid(torch.tanh(x @ w) @ w)

    def actual(x, w):
        hidden = torch.tanh(x @ w * 1.001)
        return torch.sigmoid(hidden @ w)

    verdict = closecall.locate(actual, reference, (torch.randn(8, 8), torch.randn(8, 8)))
    assert (verdict.where.module, verdict.where.op) == (None, "mul")
    assert "1.001" in line_of(verdict)


def test_each_changed_constant_of_one_function_is_listed():
    def network(x, w, first=0.3, second=0.3):
        x = torch.tanh(x @ w * first)
        x = torch.tanh(x @ w * 0.3)
        return torch.tanh(x @ w * second)

    args = torch.randn(8, 16).bfloat16(), torch.randn(16, 16).bfloat16()
    verdict = closecall.locate(lambda x, w: network(x, w, 0.301, 0.31), network, args)
    first, second = (each["where"]["line"] for each in verdict.evidence["culprits"])
    assert "first" in line_of(verdict) and second == first + 2


def test_a_model_inside_a_function_or_a_wrapper_keeps_its_names():
    model, x = Model(1), torch.randn(1, 8, 16)
    actual = changed(model, "blocks.0.act", lambda _: nn.SiLU())
    assert blamed(closecall.locate(lambda x: actual(x)["hidden"], model, x)) == ["blocks.0.act"]
    assert blamed(closecall.locate(nn.Sequential(actual), model, x)) == ["blocks.0.act"]


def test_a_missing_layer_is_named():
    model = Model()
    actual = copy.deepcopy(model)
    del actual.blocks[1]
    verdict = closecall.locate(actual, model, torch.randn(1, 8, 16))
    assert verdict.kind == "bug"
    assert "blocks.1 in the reference" in str(verdict)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_each_faulty_kernel_of_one_function_is_listed():
    is_faulty = []

    def reference(x):
        hidden = torch.tanh(x @ x)
        return torch.atan(hidden @ x) @ x

    def actual(x):
        is_faulty.append(True)
        try:
            return reference(x)
        finally:
            is_faulty.clear()

    def kernel(op):
        return lambda x: op(x, out=torch.empty_like(x)) * (1.01 if is_faulty else 1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", kernel(torch.tanh), "CPU")
        library.impl("atan", kernel(torch.atan), "CPU")
        verdict = closecall.locate(actual, reference, torch.randn(8, 8))
    assert [each["where"]["op"] for each in verdict.evidence["culprits"]] == ["tanh", "atan"]
