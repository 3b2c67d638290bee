"""Time `closecall triage`, and weigh its memory, on logs that this script writes.

    python triage_speed.py [--megabytes N]

Times are CPU time, the best of three, so that a busy machine matters less. The peer is the least
that a reader in Python does: start, and look at every line. Memory is the peak of the process,
which only Unix reports.

The exit status is 0 when a plain log is read at 50 MB/s, a log ten times as long takes at most
1.2 times the memory, and start-up takes at most half a second.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 3
MIN_MB_PER_S, MAX_GROWTH, MAX_START_UP_S = 50, 1.2, 0.5
OPS = ("add", "addmm", "softmax", "nn_functional_conv2d", "linalg_solve", "cumsum", "fft_rfft")
STAMP = "2026-01-01T00:00:00.0000000Z "
SCAN = "import sys; print(sum('not close' in line for line in open(sys.argv[1])))"
FAILURE = """\
{rule} TestOpsXPU.{name} {rule}
Traceback (most recent call last):
{frames}AssertionError: Tensor-likes are not close!

Mismatched elements: {count} / 4096 ({share:.1%})
Greatest absolute difference: {error} at index (3, 7) (up to 1e-05 allowed)
Greatest relative difference: {relative} at index (9, 2) (up to 1.3e-06 allowed)
---------------------------- Captured stdout call ----------------------------
"""
FRAME = '  File "torch/testing/common.py", line 40, in wrapper\n    method(*args, **kwargs)\n'


def name_of(number):
    return f"test_compare_cpu_{OPS[number % len(OPS)]}_{number}_xpu_float32"


def lines_of(size, failures):
    """A verbose run: half of it passing tests, and half what the failing ones printed."""
    draw = random.Random(0)
    each = size // failures // 2 // 100  # lines of about 100 characters
    yield "=" * 30 + " test session starts " + "=" * 30 + "\n"
    for number in range(failures):
        for other in range(each):
            yield f"test/test_ops.py::TestOpsXPU::{name_of(other)} PASSED [0.0123s] [ 50%]\n"
        yield f"test/test_ops.py::TestOpsXPU::{name_of(number)} FAILED [0.0123s] [ 50%]\n"
    yield "=" * 35 + " FAILURES " + "=" * 35 + "\n"
    for number in range(failures):
        count, error = draw.randrange(1, 4096), 10 ** draw.uniform(-5, 1)
        figures = {"count": count, "share": count / 4096, "error": error, "relative": 3 * error}
        text = FAILURE.format(rule="_" * 9, name=name_of(number), frames=FRAME * 8, **figures)
        yield from text.splitlines(keepends=True)
        for step in range(each):
            yield f"[{step}] Compiling kernel_{step}, BLOCK=128: 0 errors, max difference 1e-07\n"
    yield "=" * 28 + " short test summary info " + "=" * 28 + "\n"
    for number in range(failures):
        yield f"FAILED test/test_ops.py::TestOpsXPU::{name_of(number)} - AssertionError: Tens...\n"
    yield f"====== {failures} failed in 12.34s ======\n"


def measure(command):
    """The best CPU time in seconds, the peak memory in MB, and what the command printed."""
    runs = []
    for _ in range(ROUNDS):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            printed = child.stdout.read()
            usage = os.wait4(child.pid, 0)[2]
        peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        runs.append((usage.ru_utime + usage.ru_stime, peak, printed))
    return min(runs)


def row(label, path, size, failures, prefix="", packed=False):
    with path.open("w") as log:
        log.writelines(prefix + line for line in lines_of(size, failures))
    megabytes, scan = path.stat().st_size / 1e6, measure([sys.executable, "-c", SCAN, path])[0]
    if packed:
        with path.open("rb") as plain, gzip.open(path := path.with_suffix(".gz"), "wb", 1) as out:
            shutil.copyfileobj(plain, out)
    seconds, peak, printed = measure([sys.executable, "-m", "closecall", "triage", path, "--json"])
    if (found := len(json.loads(printed)["failures"])) != failures:
        sys.exit(f"{label}: found {found} failures of {failures}")
    rate = megabytes / seconds
    print(f"{label:22}{megabytes:7.0f}{failures:10,}{seconds:8.2f}{rate:7.0f}", end="")
    print(f"{seconds / scan:13.1f}{peak:9.0f}", flush=True)
    return seconds, rate, peak


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=200, metavar="N")
    size = parser.parse_args().megabytes * 1_000_000
    print(f"{'log':22}{'MB':>7}{'failures':>10}{'CPU s':>8}{'MB/s':>7}{'x line scan':>13}  peak MB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.log"
        start_up, _, _ = row("one failure", path, 2000, 1)
        _, _, small = row("a tenth as long", path, size // 10, 200)
        _, rate, large = row("plain", path, size, 200)
        row("with timestamps", path, size, 200, prefix=STAMP)
        row("gzip", path, size, 200, packed=True)
        row("thousands of failures", path, size // 10, 5000)
    is_met = rate >= MIN_MB_PER_S and large <= MAX_GROWTH * small and start_up <= MAX_START_UP_S
    print(
        f"{rate:.0f} MB/s, {large / small:.2f} times the memory for ten times the log,"
        f" start-up {start_up:.2f} s: {'PASS' if is_met else 'FAIL'}"
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
