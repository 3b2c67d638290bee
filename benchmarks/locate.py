"""Does locate name the right submodule of a pretrained model, and blame nothing in a right one?

    python benchmarks/locate.py [--model gpt2|resnet] [--dtype float32|bfloat16] [--only TEXT]

It needs transformers, and downloads distilgpt2 and ResNet-50.
"""

import argparse
import copy
import time
from collections import Counter

import torch
import transformers
from locate_faults import IMAGES, LANGUAGE

import closecall

SENTENCE = "The quick brown fox jumps over the dog"


def gpt2(dtype):
    """Its 50,257 words would take half of the time, so it has no head and a frozen table."""
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
    model.wte.requires_grad_(False)
    return model.eval(), tokens.input_ids, LANGUAGE


def resnet(dtype):
    """The image is smooth noise with some grain, 32 by 32."""
    name = "microsoft/resnet-50"
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=dtype)
    torch.manual_seed(0)
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 8, 8), size=32, mode="bicubic")
    return model.eval(), (image + 0.1 * torch.randn_like(image)).to(dtype), IMAGES


def rewritten(model):
    """The same mathematics through other kernels, so that the two sides round differently."""
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    if hasattr(twin, "h"):
        twin.set_attn_implementation("eager")
        for block in twin.h:
            block.mlp.act = torch.nn.GELU(approximate="tanh")
    return twin


def measure(model, x, faults, only):
    for title, make in (("unchanged", copy.deepcopy), ("other kernels", rewritten)):
        if only in title:
            start = time.perf_counter()
            verdict = closecall.locate(make(model), model, x)
            blamed = Counter(
                f"{c['pass']} {c['where']['op']}" for c in verdict.evidence["culprits"]
            )
            seconds = time.perf_counter() - start
            print(
                f"  {title}: {verdict.kind} ({verdict.confidence}) {dict(blamed)}, {seconds:.0f} s"
            )
    chosen = [each for each in faults if only in f"{each.kind} {each.what}"]
    named = alone = small = 0
    for fault in chosen:
        actual = copy.deepcopy(model)
        fault.plant(actual.get_submodule(fault.module))
        verdict = closecall.locate(actual, model, x)
        where, evidence = verdict.where, verdict.evidence
        is_named = verdict.kind in ("bug", "precision-loss") and where.module == fault.module
        size = evidence.get("gap") or evidence.get("relative_error") or float("nan")
        named += is_named
        alone += is_named and len(evidence["culprits"]) == 1
        small += is_named and size < 0.01
        print(
            f"  {'ok  ' if is_named else 'MISS'} {fault.kind:15} {fault.what:24} {size:8.1e}"
            f"  {verdict.kind}, {verdict.cause}; {where and where.op};"
            f" {len(evidence['culprits'])} blamed",
            flush=True,
        )
    print(f"  named {named} of {len(chosen)}; {alone} with no other blamed; {small} under 1%")


def main():
    models = {"gpt2": gpt2, "resnet": resnet}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=models)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--only", default="", help="the cases whose description has this text")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for dtype in [options.dtype] if options.dtype else ["bfloat16", "float32"]:
        for name in [options.model] if options.model else models:
            print(f"{name}, {dtype}", flush=True)
            measure(*models[name](getattr(torch, dtype)), options.only)


if __name__ == "__main__":
    main()
