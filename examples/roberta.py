"""A real model on a real sentence: through ONNX Runtime, with TF32, and with a wrong GELU.

    python examples/roberta.py [MODEL]

It downloads FacebookAI/roberta-base (500 MB), and needs transformers, onnxruntime and onnxscript.
"""

import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers
from emulation import EmulatedTF32

import closecall

SENTENCE = "The test failed on the new GPU, and nobody knew whether it was rounding or a bug."


class Outputs(torch.nn.Module):
    """The model's first output: logits, or the hidden states of a model with no head."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens)[0]


def load(name, kind=transformers.AutoModelForMaskedLM):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = Outputs(kind.from_pretrained(name)).eval().requires_grad_(False)
    return model, tokenizer(SENTENCE, return_tensors="pt").input_ids


def through_onnx_runtime(model, tokens):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (tokens,), path, input_names=["tokens"], verbose=False)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"tokens": tokens.numpy()})[0]


def with_tf32(model, tokens):
    with EmulatedTF32():
        return model(tokens)


def with_tanh_gelu(model, tokens, layer):
    block = model.model.base_model.encoder.layer[layer].intermediate
    original, block.intermediate_act_fn = block.intermediate_act_fn, torch.nn.GELU("tanh")
    try:
        return model(tokens)
    finally:
        block.intermediate_act_fn = original


def main(name="FacebookAI/roberta-base"):
    model, tokens = load(name)
    tf32 = with_tf32(model, tokens)
    for title, actual, precision in (
        ("ONNX Runtime", through_onnx_runtime(model, tokens), None),
        ("Emulated TF32", tf32, None),
        ("Emulated TF32, declared", tf32, "tf32"),
        ("The tanh form of GELU in layer 5", with_tanh_gelu(model, tokens, 5), None),
    ):
        gap = (torch.as_tensor(actual) - model(tokens)).abs().max()
        print(f"\n{title}: the output moves by up to {gap:.2g}")
        print(closecall.judge(actual, model, tokens, precision=precision), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
