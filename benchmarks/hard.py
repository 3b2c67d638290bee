"""Score closecall.judge on cases that a simple rounding model gets wrong.

    python hard.py [--cases FOLDER] [--seed N] [--only TEXT] [--audit]

Each file in the cases folder yields problems: a reference, its inputs, a precision and
a few outputs, each with the verdicts that are accepted for it. All are true by
construction. A case is one output of one problem, and it is faulty when `rounding` is
not accepted.

The exit status is 0 when at least 95% of the cases are right and no faulty case is
called rounding. --audit checks the cases themselves, and needs no closecall.
"""

import argparse
import copy
import math
import sys
import time
from pathlib import Path

import torch
from scoring.audit import audit
from scoring.folders import load_folder

MIN_RIGHT = 0.95
CLEAR_FACTOR = 4.0
HOPELESS_ERROR = 0.25


def load_cases(folder, seed, only):
    """Yield (name, problem, outputs, accepted kinds)."""
    modules = load_folder(folder)
    for stem, module in modules.items():
        for build in getattr(module, "BUILDERS", ()):
            for problem in build(modules["common"].Draw(build, seed)):
                title = f"{stem}/{build.__name__}/{problem.precision or 'default'}"
                for label, (outputs, accepted) in problem.cases.items():
                    if only in f"{title}/{label}":
                        yield f"{title}/{label}", problem, outputs, accepted


# Checking the cases


def tensors(outputs):
    if isinstance(outputs, dict):
        outputs = [outputs[key] for key in sorted(outputs)]
    if not isinstance(outputs, tuple | list):
        outputs = [outputs]
    return [torch.as_tensor(output).detach() for output in outputs]


def run_native(problem):
    return problem.reference(*copy.deepcopy(problem.args))


def run_float64(problem):
    reference = problem.reference
    if isinstance(reference, torch.nn.Module):
        reference = copy.deepcopy(reference).double()
    args = copy.deepcopy(problem.args)
    return reference(*(a.double() if a.is_floating_point() else a for a in args))


def distance(output, exact, where=None):
    """Relative error in the 2-norm; never under that of storing the output."""
    if output.shape != exact.shape:
        return math.inf
    floor = torch.finfo(output.dtype).eps / 4 if output.is_floating_point() else 0
    if where is not None:
        output, exact = output[where], exact[where]
    error = (output.double() - exact).norm() / exact.double().norm().clamp_min(1e-300)
    return max(error.nan_to_num(math.inf, math.inf).item(), floor)


def distances(problem, outputs, exact):
    pairs = zip(tensors(outputs), exact, strict=True)
    return [distance(output, e, problem.where) for output, e in pairs]


def audit_case(problem, outputs, accepted):
    """Give whether the case is what it claims to be, and the figures that say so."""
    exact, native = tensors(run_float64(problem)), run_native(problem)
    errors = distances(problem, outputs, exact)
    if problem.hopeless:
        own = max(distances(problem, native, exact))
        return min(own, max(errors)) >= HOPELESS_ERROR, f"reference is off by {own:.2g}"
    if "rounding" in accepted:
        whole = max(map(distance, tensors(outputs), exact))
        note = f"error {whole:.1e}, {max(errors):.1e} where measured"
        return max(errors) < HOPELESS_ERROR, note
    correct = [o for o, kinds in problem.cases.values() if "rounding" in kinds]
    levels = [distances(problem, o, exact) for o in (native, *correct, *problem.also)]
    worst = [max(*level, 1e-300) for level in zip(*levels, strict=True)]
    ratio = max(error / level for error, level in zip(errors, worst, strict=True))
    return ratio >= CLEAR_FACTOR, f"{min(ratio, 1e9):.3g}x the worst correct twin"


# Scoring the judge


def ask(judge, problem, outputs):
    outputs, args = copy.deepcopy((outputs, problem.args))
    try:
        return judge(outputs, problem.reference, args, precision=problem.precision).kind
    except Exception as error:  # noqa: BLE001 - a crash is an answer, and is scored
        return repr(error)[:120]


def score(judge, cases):
    total = right = faulty = excused = 0
    start = time.perf_counter()
    for name, problem, outputs, accepted in cases:
        kind = ask(judge, problem, outputs)
        total += 1
        right += kind in accepted
        faulty += "rounding" not in accepted
        excused += "rounding" not in accepted and kind == "rounding"
        if kind not in accepted:
            print(f"{name}: said {kind}, is {' or '.join(accepted)}", flush=True)
    if not total:
        sys.exit("no case matches")
    passed = right / total >= MIN_RIGHT and not excused
    print(
        f"closecall: right {right}/{total} ({right / total:.1%}), faulty called"
        f" rounding {excused}/{faulty}, {time.perf_counter() - start:.0f} s:"
        f" {'PASS' if passed else 'FAIL'}"
    )
    return passed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = Path(__file__).parent / "hard_cases"
    parser.add_argument("--cases", type=Path, default=default, metavar="FOLDER")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", metavar="TEXT")
    parser.add_argument("--audit", action="store_true")
    options = parser.parse_args()
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)  # so that outputs do not depend on the number of cores
    cases = load_cases(options.cases.resolve(), options.seed, options.only)
    if options.audit:
        return 0 if audit(cases, audit_case) else 1
    try:
        from closecall import judge
    except ImportError as error:
        sys.exit(f"{error}; --audit runs without closecall")
    return 0 if score(judge, cases) else 1


if __name__ == "__main__":
    sys.exit(main())
