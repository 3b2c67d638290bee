"""Score the causes that closecall.judge names for faults outside its catalogue.

    python open_set.py [--only SUBSTRING] [--verbose] [--audit]

The cases are Triton kernels, run on the CPU by Triton's interpreter. Each has a correct
version, the control, and planted faults, which are model-labelled with their kind and the
causes that would be true of them. A wrong kind counts as a wrong cause. `ill-posed` and
`undecided` accuse nothing, and are counted apart.

The exit status is 0 when no control is accused, no fault is called rounding, at most 3% of
the faults are firm with a wrong cause, and the judge never raises. --audit checks the
cases themselves, and needs no closecall.
"""

import argparse
import math
import os
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from scoring.audit import audit
from scoring.folders import load_folder

MAX_FIRM_WRONG = 0.03
CLEAR_FACTOR = 4.0
CLOSE = {torch.float32: 1e-4, torch.float16: 1e-3}  # large angles cost float32 three digits
ACCUSATIONS = ("bug", "precision-loss")

PASSED, ACCUSED, UNSETTLED = "control passed", "control accused", "control not settled"
EXCUSED, OPEN, CRASHED = "called rounding", "undecided or ill-posed", "raised"
RIGHT, UNKNOWN = "right cause named", "cause unknown"
LIKELY_WRONG, FIRM_WRONG = "likely, with a wrong cause", "firm, and the wrong cause"


def load_cases(only):
    """Yield (name, kernel, arguments, the fault's name). A control's is empty."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when the case files import triton
    for module in load_folder(Path(__file__).resolve().parent / "open_set_cases").values():
        for kernel in getattr(module, "KERNELS", ()):
            torch.manual_seed(0)
            args = kernel.inputs()
            for fault in ("", *kernel.faults):
                name = f"{kernel.name}/{fault or 'control'}"
                if only in name:
                    yield name, kernel, args, fault


def run(kernel, args, fault):
    with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
        return kernel.launch(fault, *args)


# Checking the cases


def tensors(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def distances(output, exact):
    """Relative error in the 2-norm and the max-norm; never under that of storing it."""
    floor = torch.finfo(output.dtype if output.is_floating_point() else torch.float32).eps / 4
    error, exact = (output.double() - exact).nan_to_num(math.inf), exact.double()
    ratios = error.norm() / exact.norm(), error.abs().max() / exact.abs().max()
    return [max(ratio.item(), floor) for ratio in ratios]


def audit_case(kernel, args, fault):
    """Give whether the case is what it claims to be, and the figure that says so."""
    exact = tensors(kernel.reference(*(a.double() if a.is_floating_point() else a for a in args)))
    control = tensors(run(kernel, args, ""))
    levels = [distances(*pair) for pair in zip(control, exact, strict=True)]
    if not fault:
        norms = [norm for norm, _ in levels]
        close = all(n <= CLOSE.get(o.dtype, 1e-7) for n, o in zip(norms, control, strict=True))
        return close, f"error {max(norms):.1e}"
    errors = map(distances, tensors(run(kernel, args, fault)), exact)
    ratio = (np.array(list(errors)) / levels).max()
    return ratio >= CLEAR_FACTOR, f"{min(ratio, 1e9):.3g}x the control's error"


# Scoring the judge


def is_true(cause, label):
    """TF32 and float16 have the same fraction bits, so either stands for the other."""
    return cause.replace("tf32", "float16") in {c.replace("tf32", "float16") for c in label.causes}


def mark(verdict, label):
    if label is None:
        if verdict.kind in ACCUSATIONS:
            return ACCUSED
        return PASSED if verdict.kind == "rounding" else UNSETTLED
    if verdict.kind not in ACCUSATIONS:
        return EXCUSED if verdict.kind == "rounding" else OPEN
    if verdict.kind == label.kind and verdict.cause is None:
        return UNKNOWN
    if verdict.kind == label.kind and is_true(verdict.cause, label):
        return RIGHT
    return FIRM_WRONG if verdict.confidence == "firm" else LIKELY_WRONG


def describe(label):
    if label is None:
        return "correct"
    return f"{label.kind} ({', '.join(sorted(label.causes)) or 'no listed cause'}): {label.truth}"


def score(judge, cases, verbose):
    counts, start = Counter(), time.perf_counter()
    for name, kernel, args, fault in cases:
        label, output = kernel.faults.get(fault), run(kernel, args, fault)
        counts["faults" if fault else "controls"] += 1
        try:
            verdict = judge(output, kernel.reference, args)
        except Exception as error:  # noqa: BLE001 - a crash is an answer, and is scored
            counts[CRASHED] += 1
            print(f"{CRASHED}: {name}: {error!r}", flush=True)
            continue
        result = mark(verdict, label)
        counts[result] += 1
        if label and verdict.kind in ACCUSATIONS:
            counts["caught"] += 1
            counts["wrong kind"] += verdict.kind != label.kind
        if verbose or result not in (PASSED, RIGHT, UNKNOWN):
            said = f"{verdict.confidence} {verdict.kind} ({verdict.cause})"
            print(f"{result}: {name}: said {said}, is {describe(label)}", flush=True)
        if verbose:
            print(f"{verdict}\n")
    return summarise(counts, time.perf_counter() - start)


def summarise(counts, seconds):
    faults = counts["faults"]
    passed = counts[FIRM_WRONG] <= MAX_FIRM_WRONG * faults
    passed &= not (counts[ACCUSED] or counts[EXCUSED] or counts[CRASHED])
    rows = EXCUSED, OPEN, "caught", "wrong kind", RIGHT, UNKNOWN, LIKELY_WRONG, FIRM_WRONG
    print(
        f"closecall: controls accused {counts[ACCUSED]}/{counts['controls']}; of {faults} faults:"
        f" {'; '.join(f'{row} {counts[row]}' for row in rows)}"
        f" ({counts[FIRM_WRONG] / max(faults, 1):.1%}); {CRASHED} {counts[CRASHED]};"
        f" {seconds:.0f} s: {'PASS' if passed else 'FAIL'}"
    )
    return passed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="SUBSTRING")
    parser.add_argument("--verbose", action="store_true", help="print every truth and report")
    parser.add_argument("--audit", action="store_true")
    options = parser.parse_args()
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)  # so that outputs do not depend on the number of cores
    try:
        cases = list(load_cases(options.only))
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; the cases need triton")
    if not cases:
        sys.exit("no case matches")
    if options.audit:
        return 0 if audit(cases, audit_case) else 1
    try:
        from closecall import judge
    except ImportError as error:
        sys.exit(f"{error}; --audit runs without closecall")
    return 0 if score(judge, cases, options.verbose) else 1


if __name__ == "__main__":
    sys.exit(main())
