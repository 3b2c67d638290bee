"""Does locate name the right op, or a span that holds it, in a port with another structure?

    python benchmarks/locate_ports.py [--dtype float32|bfloat16] [--only TEXT] [--reports]

It needs transformers, and downloads SmolLM2-135M-Instruct. The port is locate_llama.py.
"""

import argparse
import re
import runpy
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import closecall

PORT = Path(__file__).with_name("locate_llama.py").read_text()
SENTENCE = "The quick brown fox jumps over the lazy dog"


class Fault(NamedTuple):
    what: str
    module: str | None  # the first whose result is wrong; None for the outermost
    old: str
    new: str
    run: str = "prompt"
    table: str | None = None  # through which a line that has run beforehand is at fault


ATTENTION, MLP, NORM = (f"blocks.0.{n}" for n in ("attention", "feed_forward", "attention_norm"))
FAULTS = [
    Fault("rotary in halves", ATTENTION, "(-1, 2))\n", "(2, -1)).mT\n"),
    Fault("rotary sign", ATTENTION, "a * cos - b * sin", "a * cos + b * sin"),
    Fault("rotary base", ATTENTION, "* base **", "* 10000 **", table="turns"),
    Fault("keys not rotated", ATTENTION, "rotate(k, turns)", "k"),
    Fault(
        "shared heads in turn",
        ATTENTION,
        "repeat_interleave(self.groups, 1)",
        "repeat(1, self.groups, 1, 1)",
    ),
    Fault("keys for values", ATTENTION, "positions] = v", "positions] = k"),
    Fault("scale by width", ATTENTION, "self.size**-0.5", "x.shape[-1] ** -0.5"),
    Fault("scale 1/sqrt(63)", ATTENTION, "self.size**-0.5", "(self.size - 1) ** -0.5"),
    Fault("sees the next token", ATTENTION, ".tril()", ".tril(1)", table="causal"),
    Fault("masked with zero", ATTENTION, "-torch.inf", "0.0"),
    Fault("heads not moved back", ATTENTION, "heads.transpose(1, 2)", "heads"),
    Fault("gate and up swapped", MLP, "gate, up =", "up, gate ="),
    Fault("GELU for SiLU", MLP, "F.silu", "F.gelu"),
    Fault("eps 1e-6", NORM, "+ self.eps", "+ 1e-6"),
    Fault("1 + weight", NORM, "* self.weight", "* (1 + self.weight)"),
    Fault("residual from the input", "blocks.0", "return h +", "return x +"),
    Fault("embeddings scaled", None, "embeddings(tokens)", "embeddings(tokens) * 1.02"),
    Fault(
        "position off by one",
        ATTENTION,
        "self.turns[positions]",
        "self.turns[positions + (len(positions) == 1)]",
        "decode",
    ),
    Fault(
        "cache slot off by one", ATTENTION, "torch.tensor([at])", "torch.tensor([at]) + 1", "decode"
    ),
    Fault(
        "cache keeps one value",
        ATTENTION,
        "self.values[:, :, positions]",
        "self.values.zero_()[:, :, positions]",
        "decode",
    ),
]


def original(dtype):
    """Two layers, and only the sentence's words and 256 others."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    del model.model.layers[2:]
    model.config.num_hidden_layers = 2
    table = model.model.embed_tokens.weight.data
    table[: len(words)] = table[words]
    model.resize_token_embeddings(len(words) + 256)
    return model.eval(), torch.arange(len(words))[None]


def locate(text, run, model, tokens, file):
    file.write_text(text)
    code = runpy.run_path(str(file))
    port, run = code["converted"](model), code[run]
    return closecall.locate(lambda x: run(port, x), lambda x: model(x).logits, tokens)


def place(verdict, fault):
    """Whether the op is right, or else the report's span holds the fault; and that span's lines."""
    line = PORT[: PORT.index(fault.old)].count("\n") + 1
    if verdict.where.op:
        return "right op" if verdict.where.line == line else "WRONG OP", 1
    span = re.search(r"\n  span:(.*\n(?: {13}or .*\n)*)", str(verdict))
    text, lines = span[1] if span else "", set()
    for listed in re.findall(r"\.py:([\d, -]+)", text):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", listed):
            lines.update(range(int(first), int(last or first) + 1))
    holds = line in lines or fault.table in re.findall(r"\w+", text)
    return "in the span" if holds else "OUTSIDE THE SPAN", len(lines)


def measure(model, tokens, options, folder):
    for run in ("prompt", "decode"):
        if options.only in f"clean {run}":
            start = time.perf_counter()
            verdict = locate(PORT, run, model, tokens, folder / f"{run}.py")
            seconds = time.perf_counter() - start
            print(f"  clean {run}: {verdict.kind} ({verdict.confidence}), {seconds:.0f} s")
            if options.reports:
                print(verdict)
    counts, widths = Counter(), []
    chosen = [each for each in FAULTS if options.only in each.what]
    for index, fault in enumerate(chosen):
        assert PORT.count(fault.old) == 1, fault.what
        text = PORT.replace(fault.old, fault.new)
        verdict = locate(text, fault.run, model, tokens, folder / f"port{index}.py")
        marks, width = ["MISSED"], 0
        if verdict.kind == "bug":
            where, width = place(verdict, fault)
            is_named = verdict.where.module == fault.module
            marks = ["found", "right module" if is_named else "OTHER MODULE", where]
            widths += [width] * (where == "in the span")
        counts.update(marks)
        print(
            f"  {fault.what:24} {', '.join(marks)} ({width}); {verdict.kind}, {verdict.cause}",
            flush=True,
        )
        if options.reports:
            print(verdict)
    print(f"  of {len(chosen)}: {dict(counts)}; lines in a span: {sorted(widths)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--only", default="", help="the cases whose description has this text")
    parser.add_argument("--reports", action="store_true", help="print each report")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for dtype in [options.dtype] if options.dtype else ["float32", "bfloat16"]:
        print(dtype, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            measure(*original(getattr(torch, dtype)), options, Path(folder))


if __name__ == "__main__":
    main()
