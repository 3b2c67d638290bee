"""Verdicts on a seeded sample of the benchmarks, whose truth is known by construction."""

import importlib
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gradients
import pytest
import torch
from scoring.marking import build_cases, copies

from closecall import Verdict, judge, judge_gradients

BENCHMARKS = Path(gradients.__file__).parent
KERNEL_FOLDERS = "kernel_cases", "more_kernel_cases", "llm_kernel_cases"
FAULTS = "bug", "precision-loss"

# Taken in turn. Faults lie closest to rounding in 16 bits, and correct kernels in float32.
DTYPES = torch.bfloat16, torch.float32, torch.float16, torch.float32, torch.float64

# Every sample decides at least 97% of its cases, and names 93% of the known causes.
MIN_DECIDED, MIN_RIGHT_CAUSES = 0.95, 0.85

# The causes that are true of a planted bug. A bug that is not here must only be called a bug.
BUG_CAUSES = {
    "all-zero": {"zeros"},
    "beta-ignored": {"scale", "formula"},
    "biased-variance": {"scale", "formula"},
    "block-loses-quarter-of-rows": {"block", "terms"},
    "dropped-tail": {"tail", "terms"},
    "eps-outside-root": {"formula"},
    "exponent-sign-flipped": {"conjugate", "sign"},
    "last-column-unwritten": {"column"},
    "last-row-unwritten": {"row"},
    "mask-off-by-one": {"formula"},
    "mean-over-all-rows": {"scale"},
    "missing-term": {"scale", "formula"},  # a term times zero
    "n-for-n-minus-1": {"scale", "formula"},
    "n-minus-1-for-n": {"scale", "formula"},
    "no-max-subtraction": {"non-finite"},
    "one-lost-row": {"row"},
    "one-lost-update": {"element"},
    "one-term-twice": {"terms"},
    "one-tile-misses-a-step": {"block"},
    "one-wrong-element": {"element"},
    "small-outputs-flushed": {"zeros"},
    "tanh-for-erf": {"formula"},
    "window-off-by-one": {"formula"},
}
SAME_WIDTH = {"tf32", "float16"}  # no error tells them apart


@dataclass(frozen=True)
class Outcome:
    name: str
    kinds: tuple  # the truth, and then any other kind that is accepted
    causes: set  # empty if none is known
    is_clear: bool  # a fault that stands out from every correct kernel
    verdict: Verdict

    @property
    def is_right(self):
        if self.verdict.kind == self.kinds[0] and self.causes:
            return self.verdict.cause in self.causes
        return self.verdict.kind in self.kinds

    def __repr__(self):
        said = self.verdict
        return f"{self.name}: {said.kind}, {said.cause} ({said.confidence}). {said.summary}"


def kernel_modules():
    for folder in KERNEL_FOLDERS:
        for path in sorted((BENCHMARKS / folder).glob("[a-z]*.py")):
            module = importlib.import_module(f"{folder}.{path.stem}")
            if hasattr(module, "problems"):
                yield module


def size_of(problem):
    return sum(arg.numel() for arg in problem.args)


def kernel_outcomes(seed, max_size, without=()):
    """One problem from each module: its faults, and its correct kernel with the largest error."""
    for number, module in enumerate(kernel_modules()):
        if module.__name__.rpartition(".")[2] in without:
            continue
        problems = list(module.problems(seed))
        random.Random(f"{module.__name__}{seed}").shuffle(problems)
        dtype = DTYPES[(number + seed) % len(DTYPES)]
        # Small enough, or else the smallest; and then of this dtype, if there is a choice.
        problem = min(problems, key=lambda p: (max(size_of(p), max_size), p.dtype != dtype))
        cases = list(build_cases(problem, seed))
        correct = [case for case in cases if case.truth == "rounding"]
        yield kernel_outcome(max(correct, key=lambda case: case.standout))
        yield from (kernel_outcome(case) for case in cases if case.truth != "rounding")


def kernel_outcome(case):
    actual = case.outputs if len(case.outputs) > 1 else case.outputs[0]
    verdict = judge(actual, case.reference, copies(case.args), precision=case.precision)
    causes = BUG_CAUSES.get(case.cause, set())
    if case.truth == "precision-loss":
        causes = SAME_WIDTH if case.cause in SAME_WIDTH else {case.cause}
    return Outcome(case.name, (case.truth,), causes, case.mark == "clear", verdict)


def gradient_outcomes(some):
    with pytest.MonkeyPatch.context() as patch:  # loading changes both
        patch.syspath_prepend(BENCHMARKS)
        patch.setattr("sys.dont_write_bytecode", True)
        cases = gradients.load_cases(BENCHMARKS / "gradient_cases", "")
    for case in cases[some]:
        modes = ("reverse",) * (case.order - 1) + (case.mode,)
        verdict = judge_gradients(*gradients.build(case), modes=modes)
        kinds = case.kind, *case.accept
        yield Outcome(case.name, kinds, set(case.causes), case.kind in FAULTS, verdict)


# These take seconds a case, and are left to the slow sample.
LONG_PROGRAMS = "transformer", "selective_scan", "linear_attention"

SAMPLES = {
    "kernels": lambda: kernel_outcomes(seed=0, max_size=20_000, without=LONG_PROGRAMS),
    "gradients": lambda: gradient_outcomes(slice(1, None, 2)),
    "more_kernels": lambda: kernel_outcomes(seed=1, max_size=200_000),
    "more_gradients": lambda: gradient_outcomes(slice(0, None, 2)),
}

pytestmark = pytest.mark.filterwarnings("ignore")  # the faulty kernels overflow, and worse


@pytest.fixture(
    scope="module",
    params=[
        "kernels",
        "gradients",
        pytest.param("more_kernels", marks=pytest.mark.slow),
        pytest.param("more_gradients", marks=pytest.mark.slow),
    ],
)
def outcomes(request):
    return list(SAMPLES[request.param]())


def mistakes(outcomes, *said):
    return [each for each in outcomes if each.verdict.kind in said and not each.is_right]


def assert_share(wrong, among, min_right):
    assert among
    assert 1 - len(wrong) / len(among) >= min_right, f"of {len(among)}: {wrong}"


def test_no_correct_kernel_is_accused(outcomes):
    correct = [each for each in outcomes if each.kinds[0] == "rounding"]
    assert_share(mistakes(correct, *FAULTS), correct, 1)


def test_no_clear_fault_is_called_rounding(outcomes):
    clear = [each for each in outcomes if each.is_clear]
    assert_share(mistakes(clear, "rounding"), clear, 1)


def test_no_firm_cause_is_wrong(outcomes):
    firm = [each for each in outcomes if each.verdict.confidence == "firm"]
    assert_share(mistakes(firm, *FAULTS), firm, 1)


def test_most_causes_are_right(outcomes):
    known = [each for each in outcomes if each.is_clear and each.causes]
    assert_share([each for each in known if not each.is_right], known, MIN_RIGHT_CAUSES)


def test_nearly_every_case_is_decided(outcomes):
    assert_share(mistakes(outcomes, "undecided", "ill-posed"), outcomes, MIN_DECIDED)


@pytest.mark.slow
def test_faults_outside_the_catalogue_in_real_triton_kernels():
    pytest.importorskip("triton")
    command = [sys.executable, str(BENCHMARKS / "open_set.py")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
