"""Measure how time and memory grow with the job, and judge outputs of 100 million elements.

    python scale.py [growth|huge] [--only SUBSTRING] [--elements N]

`growth` runs each command at a usual size and at ten times that. Time is CPU time once PyTorch is
imported, and memory is the peak of the process. For the factors, what the same command takes on a
tiny job is subtracted from both.

`huge` judges passing and failing outputs, from Python and from files. Its memory is the peak, less
that of a process that has judged four numbers. It includes the inputs and the output themselves,
and is given as a multiple of them.

Every answer is checked. The exit status is 0 when ten times the job takes at most 13 times as much
(a busy machine is good for 30%), and no huge judgement takes over 3 times its tensors. Only Unix
reports the peak of a process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

MAX_GROWTH, MAX_MULTIPLE = 13.0, 3.0
# Differences between two processes are good to about this much, so less counts as this.
LEAST_SECONDS, LEAST_MB = 0.2, 30.0
JOBS = Path(__file__).with_name("scale_jobs.py")
TIMED = """
import atexit, pathlib, sys, time{imports}
start = time.process_time()
atexit.register(lambda: pathlib.Path("seconds").write_text(str(time.process_time() - start)))
{script}
"""
# The size of each one's usual job, and its unit.
USUAL = {
    "judge-passes": (4_000_000, "elements"),
    "judge-fails": (4_000_000, "elements"),
    "compare": (16_000_000, "elements"),
    "triage": (2_000, "failures"),
    "locate": (12, "layers"),
    "judge_gradients": (100_000, "inputs"),
}
OPS, DTYPES, FAULTS = ("silu", "norm", "matmul"), ("float32", "bfloat16"), ("none", "tile", "loss")


def measure(folder, *job):
    """CPU seconds, peak MB, and MB of tensors. This process stays small, as a child starts so."""
    made = subprocess.run([sys.executable, JOBS, folder, *map(str, job)], stdout=subprocess.PIPE)
    made.check_returncode()
    plan = json.loads(made.stdout)
    command = [sys.executable, "-c", TIMED.format(**plan), *plan["arguments"]]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as child:
        printed = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    if not all(words in printed for words in plan["says"]):
        sys.exit(f"{job} should say {plan['says']}, and said:\n{printed[:2000]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return float(Path(folder, "seconds").read_text()), peak, plan["bytes"] / 1e6


def growth(folder, only):
    print(f"{'':17}{'usual job':>22}{'CPU s':>16}{'peak MB':>16}{'time':>8}{'memory':>8}")
    for name, (size, unit) in USUAL.items():
        if only in name:
            tiny, usual, large = (measure(folder, name, n) for n in (0, size, 10 * size))
            factors = [
                max(large[at] - tiny[at], least) / max(usual[at] - tiny[at], least)
                for at, least in enumerate((LEAST_SECONDS, LEAST_MB))
            ]
            figures = f"{usual[0]:8.1f}{large[0]:8.1f}{usual[1]:8.0f}{large[1]:8.0f}"
            times = "".join(f"{each:7.1f}x" for each in factors)
            print(f"{name:17}{f'{size:,} {unit}':>22}{figures}{times}", flush=True)
            yield max(factors) <= MAX_GROWTH


def huge(folder, only, elements):
    _, idle, _ = measure(folder, "judge-passes", 0)
    print(f"{'':30}{'CPU s':>8}{'tensors MB':>12}{'peak MB':>9}  multiple (above {idle:.0f} MB)")
    for job in product(("python", "files"), OPS, DTYPES, FAULTS):
        if only in (name := " ".join(job)):
            seconds, peak, own = measure(folder, "huge", elements, *job)
            multiple = (peak - idle) / own
            print(f"{name:30}{seconds:8.1f}{own:12.0f}{peak:9.0f}{multiple:10.2f}", flush=True)
            yield multiple <= MAX_MULTIPLE


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=("growth", "huge"))
    parser.add_argument("--only", default="", metavar="SUBSTRING")
    parser.add_argument("--elements", type=int, default=100_000_000, metavar="N")
    options = parser.parse_args()
    met = []
    with tempfile.TemporaryDirectory() as folder:
        if options.part != "huge":
            met += growth(folder, options.only)
        if options.part != "growth":
            met += huge(folder, options.only, options.elements)
    is_met = bool(met) and all(met)
    print(f"scale: {sum(met)}/{len(met)} targets met: {'PASS' if is_met else 'FAIL'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
