"""What the plugin costs: on passing tests, and on the largest failure that it is meant for.

    python benchmarks/plugin_cost.py [overhead | rmsnorm | rmsnorm-in-torch]

overhead   Small passing tests, with the plugin's hooks switched on and off by turns. Two whole
           runs differ by more than the cost does, so it is measured within one.
rmsnorm    One test that loops over sizes and fails at 4 x 1024 x 16384 in bfloat16, where one
           block of the weight gradient is spoiled. The kernel is NumPy's, or plain PyTorch.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

MAX_OVERHEAD, MAX_GB, BLOCK = 0.02, 12, [[9856, 9983]]
RUN = 25  # tests between switches, so that neither state always starts cold

PASSING = """
import pytest, torch

@pytest.fixture
def x():
    return torch.randn(128, 128)  # small enough for malloc to reuse, which keeps the time steady

@pytest.mark.parametrize("turn", range(6000))
def test_small(x, turn):
    for _ in range(5):
        torch.testing.assert_close(x.log_softmax(-1).exp(), x.softmax(-1))
"""

RMS_NORM = """
import torch
from torch.testing._internal.common_utils import TestCase

def reference(x, weight):
    variance = x.float().pow(2).mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(variance + 1e-5)).to(weight.dtype)

def unwrap(x):
    return x.detach().float(){unwrap}

class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.scale = ((unwrap(x) ** 2).mean(-1, keepdims=True) + 1e-5) ** -0.5
        return torch.as_tensor(unwrap(x) * ctx.scale * unwrap(weight)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        normed, grad = unwrap(x) * ctx.scale, unwrap(grad)
        parts = (grad * normed).sum(1)
        parts[2, 9856:9984] = 0
        grad = grad * unwrap(weight)
        for_x = (grad - normed * (grad * normed).mean(-1, keepdims=True)) * ctx.scale
        return tuple(torch.as_tensor(each).to(x.dtype) for each in (for_x, parts.sum(0)))

class TestNorm(TestCase):
    def test_backward(self):
        for width in (64, 768, 2048, 4096, 16384, 16384 * 4 + 123):
            x = torch.rand(4, 1024, width).bfloat16().requires_grad_()
            grad = torch.rand(4, 1024, width).bfloat16()
            weight = torch.ones(width, dtype=torch.bfloat16, requires_grad=True)
            expected = torch.autograd.grad(reference(x, weight), (weight, x), grad)
            actual = torch.autograd.grad(Kernel.apply(x, weight), (weight, x), grad)
            self.assertEqual(actual[0], expected[0], atol=0.1, rtol=0.1)
            self.assertEqual(actual[1], expected[1], atol=0.1, rtol=0.1)
"""


class Alternating:
    """Times each test whole, with closecall's plugins registered for every other few."""

    def __init__(self):
        self.seconds = {True: [], False: []}

    def pytest_runtestloop(self, session):
        manager, items = session.config.pluginmanager, session.items
        ours = {n: p for n, p in manager.list_name_plugin() if n.startswith("closecall-")}
        for number, (item, following) in enumerate(zip(items, [*items[1:], None], strict=True)):
            is_on = number // RUN % 2 == 0
            start = time.thread_time()
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            self.seconds[is_on].append(time.thread_time() - start)
            for name, plugin in ours.items() if (number + 1) % RUN == 0 else ():
                manager.unregister(plugin) if is_on else manager.register(plugin, name)
        return True


def overhead(folder):
    (folder / "test_passing.py").write_text(PASSING)
    timer = Alternating()
    status = pytest.main([str(folder), "--closecall", "-p", "no:terminal"], plugins=[timer])
    # Neighbouring runs of tests see the machine in the same state, so they are compared in pairs.
    on, off = (
        [statistics.median(seconds[at : at + RUN]) for at in range(0, len(seconds), RUN)]
        for seconds in (timer.seconds[True], timer.seconds[False])
    )
    share = statistics.median(a / b for a, b in zip(on, off, strict=True)) - 1
    each = statistics.median(off)
    print(f"overhead: {share:.1%} of a {each * 1e3:.1f} ms test ({share * each * 1e6:.0f} us)")
    return status == 0 and share <= MAX_OVERHEAD


def rms_norm(folder, unwrap):
    (folder / "test_norm.py").write_text(RMS_NORM.format(unwrap=unwrap))
    command = [sys.executable, "-m", "pytest", "--tb=no", "--closecall-json=report.json"]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):  # one has just ended
            both = process, *process.children()
            peak = max(peak, sum(each.memory_info().rss for each in both) / 1e9)
        time.sleep(0.02)
    (found,) = json.loads((folder / "report.json").read_text())["failures"]
    print(f"{found['kind']}, {found['cause']}: {found['summary']}")
    print(f"{time.perf_counter() - start:.0f} s for both runs, in {peak:.1f} GB")
    return found["kind"] == "bug" and found["where"]["ranges"] == BLOCK and peak <= MAX_GB


ROWS = {
    "overhead": overhead,
    "rmsnorm": lambda folder: rms_norm(folder, ".numpy()"),
    "rmsnorm-in-torch": lambda folder: rms_norm(folder, ""),
}

if __name__ == "__main__":
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    results = []
    for name in sys.argv[1:] or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(ROWS[name](Path(folder)))
        print(f"{name}: {'PASS' if results[-1] else 'FAIL'}", flush=True)
    sys.exit(not all(results))
