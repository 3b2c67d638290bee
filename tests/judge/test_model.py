"""The roberta example, on a smaller pretrained model."""

import importlib
from pathlib import Path

import pytest
import transformers

from closecall import judge

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("roberta")


@pytest.fixture(scope="module")
def loaded(example):
    try:
        return example.load(MODEL, transformers.AutoModel)
    except OSError as error:
        pytest.skip(f"could not download {MODEL}: {error}")


@pytest.mark.slow
def test_onnx_runtime_is_rounding(example, loaded):
    verdict = judge(example.through_onnx_runtime(*loaded), *loaded)
    assert verdict.kind == "rounding", verdict
    assert verdict.resolution < 1e-4


def test_tf32_is_a_loss_unless_declared(example, loaded):
    actual = example.with_tf32(*loaded)
    verdict = judge(actual, *loaded)
    assert (verdict.kind, verdict.cause) == ("precision-loss", "tf32"), verdict
    assert judge(actual, *loaded, precision="tf32")


def test_a_tanh_gelu_is_traced_to_its_layer(example, loaded):
    verdict = judge(example.with_tanh_gelu(*loaded, layer=3), *loaded)
    assert verdict.kind == "bug", verdict
    assert "layer.3." in verdict.where.module
