"""Score the verdicts that `closecall triage` draws from messages alone, where the truth is known.

    python triage_verdicts.py [--cases FOLDER] [--seed N] [--keep FILE]

Each kernel in the cases folder is checked as tests check it, by torch and NumPy at several
tolerances, and each gradient case by gradcheck in both modes. The failures' messages make one
log. `--keep` saves that log with the truth in its test names, to look into a wrong answer.

A fault is clear or faint as in judge.py. The exit status is 0 when at most 1% of the clear
faults are called rounding, and at most 2% of the correct kernels a bug.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gradients import build, load_cases
from scoring.marking import build_cases, load_problems, run
from torch.autograd.gradcheck import GradcheckError

HERE = Path(__file__).parent
MAX_PASSED, MAX_BLAMED = 0.01, 0.02
KINDS = ("rounding", "precision-loss", "bug", "ill-posed", "undecided")


def with_numpy(actual, expected, **tolerances):
    def array(tensor):  # NumPy has no bfloat16, so tests widen it
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()

    np.testing.assert_allclose(array(actual), array(expected), **tolerances)


def tight(actual, expected):
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=eps / 4, atol=eps / 4)


def widened(actual, expected):
    wide = torch.promote_types(actual.dtype, torch.float32)
    torch.testing.assert_close(actual.to(wide), expected.to(wide), rtol=1e-3, atol=1e-3)


# Each check, and whether the test's name tells the dtype.
CHECKS = {
    "default": (torch.testing.assert_close, True),
    "tight": (tight, True),
    "widened": (widened, False),
    "numpy": (partial(with_numpy, rtol=1e-6), False),
}


def message_of(check, *args, **kwargs):
    try:
        check(*args, **kwargs)
    except (AssertionError, GradcheckError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def without_dtypes(name):
    """Spoil the dtypes in a case's name, which would give a fault's format away."""
    return re.sub(r"(float|complex|int|fp?)\d+", r"\g<0>b", name)


def kernel_failures(folder, seed):
    for problem in load_problems(folder, seed, ""):
        expected = run(problem.reference, problem.args)
        for case in build_cases(problem, seed) if expected else ():
            truth = case.truth if case.mark != "faint" else "faint fault"
            for style, (check, is_named) in CHECKS.items():
                pairs = zip(case.outputs, expected, strict=True)
                messages = (message_of(check, got, due.to(got.dtype)) for got, due in pairs)
                if message := next(filter(None, messages), None):
                    dtype = case.dtype if is_named else ""
                    yield truth, f"{style} {dtype} {without_dtypes(case.name)}", message


def gradient_failures():
    for case in load_cases(HERE / "gradient_cases", ""):
        for fast in (False, True) if (case.order, case.mode) == (1, "reverse") else ():
            fn, args = build(case)
            if sum(each.numel() for each in args if torch.is_tensor(each)) > 2000:
                continue  # slow mode would take minutes
            try:
                message = message_of(torch.autograd.gradcheck, fn, args, fast_mode=fast)
            except (RuntimeError, ValueError):
                continue
            if message and "Jacobian" in message:
                yield f"gradient {case.kind}", f"{without_dtypes(case.name)} fast={fast}", message


def write_log(path, failures):
    with path.open("w") as log:
        for number, (truth, name, message) in enumerate(failures):
            log.write(f"FAILED t.py::test_{number}[{truth}; {name}] - {message}\n")


def score(path):
    command = [sys.executable, "-m", "closecall", "triage", str(path), "--json"]
    failures = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    answers = Counter(
        (each["test"].partition("[")[2].partition(";")[0], each["kind"])
        for each in failures["failures"]
    )
    totals = Counter(truth for truth, _ in answers.elements())
    print(f"{'truth':25}{'failures':>9}" + "".join(f"{kind:>16}" for kind in KINDS))
    for truth, total in sorted(totals.items()):
        print(f"{truth:25}{total:9}" + "".join(f"{answers[truth, kind]:16}" for kind in KINDS))
    clear = ("bug", "precision-loss", "gradient bug", "gradient precision-loss")
    passed = sum(answers[truth, "rounding"] for truth in clear), sum(map(totals.get, clear))
    correct = ("rounding", "gradient rounding")
    blamed = sum(answers[truth, "bug"] for truth in correct), sum(map(totals.get, correct))
    is_met = passed[0] <= MAX_PASSED * passed[1] and blamed[0] <= MAX_BLAMED * blamed[1]
    print(
        f"clear faults called rounding {passed[0]}/{passed[1]},"
        f" correct code called a bug {blamed[0]}/{blamed[1]}: {'PASS' if is_met else 'FAIL'}"
    )
    return is_met


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=Path, default=HERE / "kernel_cases", metavar="FOLDER")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="FILE")
    options = parser.parse_args()
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        path = options.keep or Path(folder) / "run.log"
        write_log(
            path, [*kernel_failures(options.cases.resolve(), options.seed), *gradient_failures()]
        )
        return 0 if score(path) else 1


if __name__ == "__main__":
    sys.exit(main())
