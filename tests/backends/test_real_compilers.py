import backends_faults as faults
import pytest
import torch
from torch import nn

import closecall
from closecall._workflows.backends import resolve


def network():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    return model.eval().requires_grad_(False), torch.randn(4, 8)


pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["onnxruntime", "iree"])
def test_a_sound_compiler_is_not_blamed(name):
    model, x = network()
    verdict = closecall.locate(name, model.requires_grad_(), x)
    assert verdict, verdict
    assert verdict.evidence["graph"]["judged"] == 3
    assert "forward only" in str(verdict)


def test_a_pass_before_inductor_is_found():
    backend = faults.torch_pass(faults.tanh_gelu, then="inductor")
    verdict = closecall.locate(backend, nn.Sequential(nn.GELU()), torch.randn(64))
    assert (verdict.kind, verdict.where.module, verdict.where.op) == ("bug", "0", "gelu")


def test_an_edit_of_the_onnx_model_is_found():
    verdict = closecall.locate(faults.onnx_edit(faults.wrong_epsilon), *network())
    assert (verdict.kind, verdict.where.module) == ("bug", "2")
    assert len(verdict.evidence["culprits"]) == 1


def test_an_exporter_takes_nested_arguments_and_new_shapes():
    def function(pair, *, factor):
        return {"sum": pair[0] + factor * pair[1], "sign": pair[0] > 0}

    compiled = resolve("onnxruntime").compile(function)
    for size, factor in ((3, 2), (5, 3)):
        pair = torch.arange(size), torch.ones(size, dtype=torch.int64)
        total, sign = compiled(pair, factor=factor)
        assert total.equal(pair[0] + factor) and sign.equal(pair[0] > 0)


def test_an_op_that_iree_lacks_is_decomposed():
    x = torch.arange(5) ** 2
    assert resolve("iree").compile(torch.diff)(x).equal(x.diff())


def test_a_failed_export_says_what_to_do():
    with pytest.raises(closecall.InputError, match=r"onnxruntime failed.*no branch on a tensor"):
        closecall.locate("onnxruntime", lambda x: x if x.sum() > 0 else -x, torch.randn(4))
