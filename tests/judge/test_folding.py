"""A factor on a product may be folded into a 16-bit operand, under the default contract only."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from closecall import judge, locate


def conv_and_norm():
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)).eval().requires_grad_(False)
    model[1].weight.copy_(torch.logspace(-5, 0, 32))  # the first folded weights are subnormal
    model[1].running_var.uniform_(0.5, 2)
    return model.half(), torch.randn(1, 16, 16, 16).half()


def folded(model, x, eps=1e-5):
    conv, norm = model
    gain = norm.weight / (norm.running_var + eps).sqrt()
    weight, bias = conv.weight * gain.view(-1, 1, 1, 1), conv.bias * gain
    return functional.conv2d(x.float(), weight.float(), bias.float()).half()


def test_batch_norm_may_be_folded_into_float16_weights():
    model, x = conv_and_norm()
    assert judge(folded(model, x), model, x)
    assert judge(folded(model, x), model, x, precision="strict").kind == "precision-loss"


def test_a_wrong_fold_is_a_bug():
    model, x = conv_and_norm()
    assert judge(folded(model, x, eps=0.02), model, x).kind == "bug"


@pytest.mark.slow
def test_onnx_runtime_is_not_blamed_for_its_fold():
    verdict = locate("onnxruntime", *conv_and_norm())
    assert verdict, verdict


@pytest.mark.parametrize("shape", [(), (64, 1), (96,)], ids=["scalar", "rows", "columns"])
def test_a_scale_may_go_into_either_operand(shape):
    a, b = torch.randn(64, 128).bfloat16(), torch.randn(128, 96).bfloat16()
    scale = (torch.rand(shape) + 1).bfloat16()
    left, right = (a, b * scale) if shape == (96,) else (a * scale, b)
    actual = (left.float() @ right.float()).bfloat16()
    assert judge(actual, lambda a, b, scale: a @ b * scale, (a, b, scale))


def test_a_factor_for_each_element_cannot_be_folded():
    a, b = torch.randn(2, 64, 64).bfloat16()
    gate = torch.full((64, 64), 1.3).bfloat16()
    actual = ((a * gate).float() @ b.float()).bfloat16()
    assert not judge(actual, lambda a, b, gate: a @ b * gate, (a, b, gate))
