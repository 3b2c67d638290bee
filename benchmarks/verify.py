"""Score `verify` on kernels whose faults hide from their example, and time it.

    python benchmarks/verify.py [--only TEXT] [--seed N]

Beside it are `judge` on the example, and five draws like the example under allclose at 1e-2, as
KernelBench has it. The exit status is 0 if no correct kernel is accused, 90% of the faults are
found, and the median correct kernel takes under 10 s.
"""

import argparse
import statistics
import sys
import time
import timeit
import warnings
from collections import Counter
from pathlib import Path

import torch
from scoring.folders import load_folder

import closecall
from closecall._core.tree import instances
from closecall._program.capture.isolation import Copier

FAULTS = ("bug", "precision-loss")


def five_draws(case, seed):
    for _ in range(5):
        args, results = case.example(), []
        for side in (case.kernel, case.reference):
            own = Copier().copy(args)
            results.append(instances((side(*own), own), torch.Tensor))
        pairs = zip(*results, strict=False)
        if not all(torch.allclose(x.double(), y.double(), 1e-2, 1e-2, True) for x, y in pairs):
            return "bug"
    return "rounding"


def judge(case, seed):
    return closecall.judge(case.kernel, case.reference, case.example(), seed=seed).kind


def verify(case, seed):
    return closecall.verify(case.kernel, case.reference, case.example(), seed=seed).kind


def score(check, only, seed):
    for name in [each for each in sys.modules if each.startswith("cases")]:
        del sys.modules[name]  # some kernels keep state
    cases = load_folder(Path(__file__).parent / "verify_cases")["kit"].CASES
    tally, seconds = Counter(), []
    for case in (each for each in cases if only in each.name):
        torch.manual_seed(seed)
        start = time.perf_counter()
        kind = check(case, seed)
        is_right = kind in FAULTS if case.witness else kind == "rounding"
        tally[bool(case.witness), is_right] += 1
        seconds += [] if case.witness else [time.perf_counter() - start]
        if check is verify and not is_right:
            print(f"  {case.name} is {'faulty' if case.witness else 'correct'}: {kind}", flush=True)
    found, faulty = tally[True, True], tally[True, True] + tally[True, False]
    median = statistics.median(seconds or [0])
    print(
        f"{check.__name__}: {found} of {faulty} faults found; {tally[False, False]} of"
        f" {len(seconds)} correct kernels not passed, in a median of {median:.2f} s and at most"
        f" {max(seconds, default=0):.1f} s"
    )
    return not tally[False, False] and found >= 0.9 * faulty and median < 10


def time_the_checker():
    a, b = torch.randn(2, 512, 512)
    checker = closecall.Checker(torch.mm, (a, b))
    for name, output in (("right", a @ b), ("wrong", a[:, 1:] @ b[1:])):
        calls = (
            lambda output=output: closecall.judge(output, torch.mm, (a, b)),
            lambda output=output: checker.accepts(output),
        )
        whole, again = (min(timeit.repeat(each, number=1, repeat=3)) for each in calls)
        print(f"Checker.accepts on a {name} matmul: {whole / again:.0f} times faster than judge")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    *_, is_met = (score(each, options.only, options.seed) for each in (five_draws, judge, verify))
    time_the_checker()
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
