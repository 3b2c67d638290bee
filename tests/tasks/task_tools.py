"""Small tasks and candidates in the benchmarks' layouts, and the command that checks them."""

import json
import subprocess
import sys

from command_line import in_process

CLOSECALL = [sys.executable, "-m", "closecall"]

TASK = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.linear(x).abs()

batch_size = 8
width = 32

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width]
"""
RIGHT = "return torch.addmm(self.linear.bias, x, self.linear.weight.T).abs()"
WRONG = "return self.linear(x).relu()"


def candidate(body=RIGHT, top="", first="pass"):
    return f"""
import os, sys, time, torch
{top}

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        {first}
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        {body}
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, "utf-8")


def verify(line, cwd):
    return in_process("verify", *line.split(), cwd=cwd)


def spawned(line, cwd):
    command = [*CLOSECALL, "verify", *line.split()]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)


def entries(run):
    result = json.loads(run.stdout)
    return {each["test"]: each for each in result["failures"] + result["passed"]}


def only_entry(line, cwd):
    run = verify(f"{line} --json", cwd)
    assert run.returncode in (0, 1), run.stderr
    (entry,) = entries(run).values()
    assert run.returncode == (entry["kind"] != "rounding")
    return entry


def notes(entry):
    return {each["finding"]: each for each in entry["evidence"]["notes"]}
