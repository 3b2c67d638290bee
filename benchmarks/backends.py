"""Does locate blame a sound compiler, and how far does it cut down a planted fault?

    python benchmarks/backends.py clean [WORD ...]      pretrained models through real compilers
    python benchmarks/backends.py planted [WORD ...]    faults planted inside compiled graphs
    python benchmarks/backends.py memory                peak memory against the number of layers

Only the cases whose titles hold every WORD are run. The pretrained models are downloaded.
"""

import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import backends_faults as faults
import torch
from backends_faults import aten, aten_pass, onnx_edit, torch_pass, transformer

import closecall

SENTENCE = "Nobody knew whether it was rounding or a bug."
WITHOUT_CLOSECALL = (
    "import runpy, sys; sys.modules['closecall'] = None;"
    " runpy.run_path(sys.argv[1], run_name='__main__')"
)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def distilgpt2(dtype=torch.float32):
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False, dtype=dtype)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    return Logits(model).eval().requires_grad_(False), tokens.input_ids


def resnet50(dtype=torch.float32):
    import transformers

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    blotches = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    image = torch.nn.functional.interpolate(blotches, size=64, mode="bicubic")
    return Logits(model).to(dtype).eval().requires_grad_(False), image.to(dtype)


CLEAN = [
    ("onnxruntime", torch.float32),
    ("onnxruntime", torch.float16),
    ("iree", torch.float32),
    ("inductor", torch.float32),
    ("inductor", torch.bfloat16),
]
SMALL = partial(transformer, layers=6)
SMALL_BF16 = partial(SMALL, dtype=torch.bfloat16)
TRAINING = partial(SMALL, requires_grad=True)
ADDMM, GELU_BACKWARD = aten.addmm.default, aten.gelu_backward.default
# The model, the back end, and the module that the first culprit must lie in.
PLANTED = {
    "torch pass, then inductor": (transformer, torch_pass(faults.tanh_gelu, "inductor"), "0.act"),
    "torch pass, two fused ops": (SMALL, torch_pass(faults.product_then_sum(1.001)), "0"),
    "torch pass, two fused ops, bfloat16": (
        SMALL_BF16,
        torch_pass(faults.product_then_sum(1.05)),
        "0",
    ),
    "torch pass, three fused ops": (SMALL, torch_pass(faults.norm_product_gelu), "0.act"),
    "ATen pass": (SMALL, aten_pass(faults.scaled(aten._softmax.default, 1.0001)), "0"),
    "ATen pass, only the 19th addmm": (SMALL, aten_pass(faults.scaled(ADDMM, 1.01, 18)), "4.up"),
    "ATen pass, only the 3rd addmm": (SMALL, aten_pass(faults.scaled(ADDMM, 1.01, 2)), "0.up"),
    "ATen pass, backward": (TRAINING, aten_pass(None, faults.scaled(GELU_BACKWARD, 1.01)), "5.act"),
    "ONNX attribute": (TRAINING, onnx_edit(faults.wrong_epsilon), "0.norm1"),
    "ONNX weight, by name": (SMALL, onnx_edit(faults.edited_weight("4.down.bias")), "4.down"),
    "dispatch mode": (SMALL, faults.under(faults.HalfSoftmax), "0"),
    "function mode": (SMALL, faults.under(faults.SigmoidGelu), "0.act"),
    "module swap": (SMALL, faults.swapping(torch.nn.GELU, torch.nn.SiLU), "0.act"),
    "torch.fx pass": (SMALL, faults.traced, "0.act"),
    "distilgpt2, two fused ops": (
        distilgpt2,
        torch_pass(faults.halved_cube),
        "model.transformer.h.0.mlp.act",
    ),
    "distilgpt2, ONNX weight": (
        distilgpt2,
        onnx_edit(faults.edited_weight("h.4.mlp.c_fc.bias")),
        "model.transformer.h.4.mlp.c_fc",
    ),
    "resnet50, two fused ops": (
        resnet50,
        aten_pass(faults.conv_then_norm),
        "model.resnet.encoder.stages.1.layers.0.layer.1.normalization",
    ),
}


def cpu_seconds():
    """With those of the compilers that have run as child processes."""
    return sum(os.times()[:4])


def timed(title, *args, **kwargs):
    start = cpu_seconds()
    verdict = closecall.locate(*args, **kwargs)
    seconds, compiles = cpu_seconds() - start, verdict.evidence["graph"]["compiles"]
    print(f"\n{title}: {seconds:.0f} s of CPU, {compiles} compiles\n{verdict}", flush=True)
    return verdict


def clean(*words):
    passes = []
    for backend, dtype in CLEAN:
        for load in (distilgpt2, resnet50):
            title = f"{load.__name__}, {dtype}, {backend}"
            if all(word in title for word in words):
                passes.append(bool(timed(title, backend, *load(dtype))))
    print(f"\n{sum(passes)} of {len(passes)} are rounding")
    return all(passes)


def planted(*words):
    passes = []
    for title, (load, backend, module) in PLANTED.items():
        if not all(word in title for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            verdict = timed(title, backend, *load(), save=folder)
            command = [sys.executable, "-c", WITHOUT_CLOSECALL, Path(folder, "repro.py")]
            script = subprocess.run(command, capture_output=True, text=True, check=False)
        ops = len(verdict.evidence.get("ops", []))
        is_named = any(each["module"] == module for each in verdict.evidence.get("ops", []))
        is_shown = script.returncode == 1 and "Traceback" not in script.stderr
        print(f"  => {ops} ops; right module: {is_named}; the script shows it: {is_shown}")
        passes.append(1 <= ops <= 3 and is_named and is_shown)
    print(f"\n{sum(passes)} of {len(passes)} are cut to three ops or fewer, named and shown")
    return all(passes)


def memory(layers=None):
    if layers is None:
        command = [sys.executable, __file__, "memory"]
        return not any(subprocess.call([*command, str(count)]) for count in (6, 48))
    model, _ = transformer(int(layers), width=64)
    verdict = closecall.locate(lambda function: function, model, torch.randn(32, 128, 64))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    weights = sum(each.nbytes for each in model.parameters()) / 2**20
    print(f"{layers} layers, {weights:.0f} MiB of weights: {verdict.kind}, peak {peak:.0f} MiB")
    return True


if __name__ == "__main__":
    commands = {"clean": clean, "planted": planted, "memory": memory}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    sys.exit(not commands[sys.argv[1]](*sys.argv[2:]))
