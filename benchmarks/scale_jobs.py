"""The jobs of scale.py. This writes one's files, and prints its script and its right answer.

    python scale_jobs.py FOLDER JOB SIZE [DETAILS...]

A size of 0 gives a tiny job.
"""

import json
import sys
from pathlib import Path

WIDTH, DEPTH, ROWS_AT_ONCE = 4000, 256, 500
TILE = slice(128, 192), slice(256, 384)
REFERENCES = """
import torch.nn.functional as F

def silu(x): return F.silu(x)
def norm(x): return F.layer_norm(x, x.shape[-1:])
def matmul(a, b): return a @ b
"""
FROM_PYTHON = """
import closecall, references
actual, args = torch.load("actual.pt"), torch.load("inputs.pt")
print(closecall.judge(actual, getattr(references, sys.argv[1]), args))
"""
MODELS = """
import copy, torch
from torch import nn

torch.manual_seed(0)
layers = (nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range({}))
reference = nn.Sequential(*layers).requires_grad_(False)
port = copy.deepcopy(reference)
port[-1][2] = nn.GELU("tanh")
"""
GRADIENTS = """
import closecall
torch.manual_seed(0)
weight, x = torch.randn(100, 100) / 10, torch.randn(int(sys.argv[1]), 100, requires_grad=True)
print(closecall.judge_gradients(lambda x: (x @ weight).tanh(), x))
"""
COMMAND = "from closecall.__main__ import main; main()"
WITHOUT_TORCH = ("compare", "triage")


def tensors(elements, op, dtype, fault):
    import torch

    torch.manual_seed(0)
    exec(REFERENCES, references := {})
    dtype, rows = getattr(torch, dtype), max(elements // WIDTH, 1)
    x = torch.randn(rows, DEPTH if op == "matmul" else WIDTH).to(dtype)
    others = [torch.randn(DEPTH, WIDTH).to(dtype)] if op == "matmul" else []
    narrower = torch.float16 if dtype is torch.float32 else torch.float8_e4m3fn
    actual = torch.empty(rows, WIDTH, dtype=dtype)
    for part, result in zip(x.split(ROWS_AT_ONCE), actual.split(ROWS_AT_ONCE), strict=True):
        exact = references[op](*(each.float() for each in (part, *others)))
        result.copy_(exact.to(narrower) if fault == "loss" else exact)
    if fault == "tile":
        actual[TILE] = actual[TILE].flip(0)
    return actual, (x, *others)


def huge(folder, elements, source, op, dtype, fault):
    import torch
    from safetensors.torch import save_file

    actual, args = tensors(elements, op, dtype, fault)
    (folder / "references.py").write_text(REFERENCES)
    if source == "python":
        torch.save(actual, folder / "actual.pt")
        torch.save(args, folder / "inputs.pt")
        command = [FROM_PYTHON, op]
    else:
        save_file({"0": actual}, folder / "actual.safetensors")
        save_file({str(n): arg for n, arg in enumerate(args)}, folder / "inputs.safetensors")
        files = "actual.safetensors", "--inputs", "inputs.safetensors"
        command = [COMMAND, "judge", *files, "--reference", f"references.py:{op}"]
    says = {
        "none": ["closecall: rounding"],
        "tile": ["closecall: bug", "128..191, 256..383"],
        "loss": ["closecall: precision-loss"],
    }
    return command, says[fault], sum(each.nbytes for each in (actual, *args))


def compare(folder, elements):
    import numpy as np

    expected = np.random.default_rng(0).standard_normal((elements // WIDTH + 200, WIDTH), "f4")
    np.save(folder / "expected.npy", expected)
    expected[TILE] = 0
    np.save(folder / "actual.npy", expected)
    return [COMMAND, "compare", "actual.npy", "expected.npy"], ["bug"], 2 * expected.nbytes


def triage(folder, failures):
    from triage_speed import lines_of, name_of

    failures = max(failures, 1)
    with (folder / "run.log").open("w") as log:
        log.writelines(lines_of(10_000 * failures, failures))
    return [COMMAND, "triage", "run.log", "--json"], [name_of(failures - 1)], 0


def locate(folder, layers):
    import numpy as np

    (folder / "models.py").write_text(MODELS.format(layers := max(layers, 1)))
    np.save(folder / "x.npy", np.random.default_rng(0).standard_normal((256, 256), "f4"))
    models = "models.py:port", "--reference", "models.py:reference"
    return [COMMAND, "locate", *models, "--inputs", "x.npy"], ["bug", f"{layers - 1}.2"], 0


JOBS = {
    "judge-passes": lambda folder, size: huge(folder, size, "files", "norm", "float32", "none"),
    "judge-fails": lambda folder, size: huge(folder, size, "files", "norm", "float32", "loss"),
    "judge_gradients": lambda _, size: ([GRADIENTS, str(size // 100 + 1)], ["rounding"], 0),
    "compare": compare,
    "triage": triage,
    "locate": locate,
    "huge": huge,
}

if __name__ == "__main__":
    folder, job, size, *details = sys.argv[1:]
    (script, *arguments), says, nbytes = JOBS[job](Path(folder), int(size), *details)
    imports = "" if job in WITHOUT_TORCH else ", torch._dynamo"  # as a first recording does
    plan = {"imports": imports, "script": script, "arguments": arguments}
    print(json.dumps(plan | {"says": says, "bytes": nbytes}))
