"""Time `compare` on arrays that differ, and measure the command's memory as its files grow.

    python compare.py [--only speed|memory]

Speed: closecall.compare and torch.testing.assert_close take turns on 16M elements, and the best
of three counts. "With measurements" adds what the command prints beside a verdict.

Memory: the command runs with --html on two files of 64 MB each, then of 1 GB each, in a
temporary folder. The figure is the peak resident size, mapped pages included. Linux only.

Every answer is checked. The exit status is 0 when every answer is right and every target met.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import closecall
from closecall._arrays.compare.agreement import agreement
from closecall._arrays.windows import Sides

ROUNDS = 3
SIDE = 4096
MIN_CLOSE_SPEEDUP, MIN_SPEEDUP = 5.0, 1.5
GROWTH, MAX_MEMORY_GROWTH = 16, 1.25


def noise(x, z):
    return x + 2e-7 * z


def tile(x, z):
    y = noise(x, z)
    y[1024:1088, 512:576] += z[:64, :64]
    return y


def nans(x, z):
    y = noise(x, z)
    y[::7] = np.nan
    return y


# From the expected values and some noise to the output, and the right answer.
CASES = {
    "within 2 ulp": (lambda x, z: x * 3 / 3, "rounding None"),
    "noise of a long sum": (noise, "rounding None"),
    "a bad tile": (tile, "bug block"),
    "TF32-size error": (lambda x, z: x + 3e-4 * z, "undecided None"),
    "rows of NaN": (nans, "bug non-finite"),
    "a float16 cast": (lambda x, z: x.astype("f2").astype("f4"), "precision-loss float16"),
}


def normal(seed):
    return np.random.default_rng(seed).standard_normal((2, SIDE, SIDE), np.float32)


def best_times(*calls):
    best = [math.inf] * len(calls)
    for _ in range(ROUNDS):
        for place, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[place] = min(best[place], time.perf_counter() - start)
    return best


def time_case(actual, expected):
    import torch

    def peer():
        with suppress(AssertionError):
            torch.testing.assert_close(torch.from_numpy(actual), torch.from_numpy(expected))

    return best_times(
        peer,
        lambda: closecall.compare(actual, expected),
        lambda: agreement(Sides(actual, expected)),
    )


def speed():
    print(f"{'times faster than assert_close':32}{'verdict':>16}{'with measurements':>20}")
    x, z = normal(0)
    for name, (make, answer) in CASES.items():
        actual = make(x, z)
        verdict = closecall.compare(actual, x)
        peer, ours, measuring = time_case(actual, x)
        target = MIN_CLOSE_SPEEDUP if name == "within 2 ulp" else MIN_SPEEDUP
        figures = f"{peer / ours:7.1f} ({ours * 1e3:3.0f} ms){peer / (ours + measuring):20.1f}"
        yield report(
            name, figures, [f"{verdict.kind} {verdict.cause}"], answer, peer / ours >= target
        )


def write_pair(folder, make, blocks):
    """The fault is in the last block, unless it is one that is everywhere."""
    x, z = normal(0)
    last = make(x, z)
    for name, first, final in (("a", noise(x, z) if make is tile else last, last), ("e", x, x)):
        with (folder / f"{name}.bin").open("wb") as file:
            for block in [first] * (blocks - 1) + [final]:
                block.tofile(file)


def run_command(folder):
    """Its answer and its peak memory in MB. A child's rusage would start from its parent's."""
    script = (
        "import atexit, sys; from closecall.__main__ import main;"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    options = f"a.bin e.bin --dtype float32 --shape -1,{SIDE} --json --html page.html".split()
    command = [sys.executable, "-c", script, "compare", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    found = json.loads(done.stdout)
    (entry,) = found["failures"] + found["passed"]
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return f"{entry['kind']} {entry['cause']}", peak


def memory():
    print(f"{'peak memory of the command':32}{'2 x 64 MB':>12}{'2 x 1 GB':>12}{'ratio':>12}")
    for name, (make, answer) in CASES.items():
        runs = []
        for blocks in (1, GROWTH):
            with tempfile.TemporaryDirectory() as folder:
                write_pair(Path(folder), make, blocks)
                runs.append(run_command(folder))
        answers, (small, large) = zip(*runs, strict=True)
        figures = f"{small:9.0f} MB{large:9.0f} MB{large / small:12.2f}"
        yield report(name, figures, answers, answer, large / small <= MAX_MEMORY_GROWTH)


def report(name, figures, answers, due, is_met):
    wrong = [answer for answer in answers if answer != due]
    remark = f"  WRONG: {wrong[0]}, is {due}" if wrong else "" if is_met else "  MISSED"
    print(f"  {name:30}{figures}{remark}", flush=True)
    return not remark


def main():
    parts = {"speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    met = [row for name, part in parts.items() if only in (None, name) for row in part()]
    print(f"compare: {sum(met)}/{len(met)} targets met: {'PASS' if all(met) else 'FAIL'}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
