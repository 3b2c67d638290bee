"""Build cases from problems, and mark each fault clear or faint without any judge."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .folders import load_folder

CLEAR_FACTOR = 4.0
CORRECT_PER_PROBLEM = 3


@dataclass
class Case:
    name: str
    family: str
    dtype: str
    args: tuple
    reference: Callable
    candidate: Callable
    precision: str | None
    truth: str  # rounding | precision-loss | bug
    cause: str | None
    outputs: tuple  # what candidate(*args) gave
    exact: tuple  # what the reference gives in float64
    exact_seconds: float
    standout: float  # error as a multiple of the worst correct implementation's

    @property
    def mark(self):
        if self.truth == "rounding":
            return "correct"
        return "clear" if self.standout >= CLEAR_FACTOR else "faint"


def copies(tensors):
    return tuple(t.detach().clone() for t in tensors)


def run(function, args):
    """Give the outputs as a tuple, or None from a back end that is not available."""
    outputs = function(*copies(args))
    if outputs is None:
        return None
    return copies(outputs if isinstance(outputs, tuple | list) else [outputs])


def widen(tensor):
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def run_float64(reference, args):
    return run(reference, [widen(a) for a in args])


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def identical(first, second):
    return all(map(torch.equal, first, second))


def as_matrix(tensor):
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def rms(matrix, dim):
    return matrix.square().mean(dim).sqrt()


def among_neighbours(errors, sizes, reach):
    """Raise each error to the largest among the entries of its row closest in size."""
    order = sizes.argsort(dim=-1, stable=True)
    pooled = F.max_pool1d(errors.gather(-1, order), 2 * reach + 1, 1, reach)
    return torch.empty_like(errors).scatter_(-1, order, pooled)


class Yardstick:
    """How far correct implementations stray from one exact output.

    Each element gets the largest error of any correct implementation there. A dozen
    implementations can all be lucky in one place, so an element (or row, or column)
    also takes the level of those nearest to it in size. No element's level is under
    one unit in the last place, and no row's or column's under half of one.
    """

    def __init__(self, exact, correct):
        self.exact = exact
        worst = torch.stack([self.error(output) for output in correct]).amax(0)
        size = as_matrix(exact.abs())
        info = torch.finfo(correct[0].dtype)
        ulp = info.eps * size.clamp_min(info.tiny).log2().floor().exp2()
        self.elements = among_neighbours(worst, size, 12).maximum(ulp)
        worst = worst.maximum(ulp / 2)
        self.whole = rms(worst, (0, 1)) if size.numel() >= 16 else None
        self.lines = {
            dim: among_neighbours(rms(worst, dim)[None], rms(size, dim)[None], 2)[0]
            for dim in (0, 1)
            if size.shape[dim] >= 16
        }

    def error(self, output):
        error = (widen(output) - self.exact).abs()
        return as_matrix(error.nan_to_num(nan=math.inf, posinf=math.inf))

    def standout(self, output):
        error = self.error(output)
        ratios = [error / self.elements]
        ratios += [rms(error, dim) / level for dim, level in self.lines.items()]
        if self.whole is not None:
            ratios.append(rms(error, (0, 1)) / self.whole)
        return max(ratio.nan_to_num(0, math.inf).max().item() for ratio in ratios)


def standout_meter(exact, correct):
    """Give a function from outputs to their error relative to the correct ones'."""
    sticks = [Yardstick(e, [c[i] for c in correct]) for i, e in enumerate(exact)]
    return lambda outputs: max(map(Yardstick.standout, sticks, outputs))


def load_problems(folder, seed, only):
    for module in load_folder(folder).values():
        if hasattr(module, "problems"):
            for problem in module.problems(seed):
                names = [*problem.correct, *problem.faults]
                if any(only in f"{problem.name}/{name}" for name in names):
                    yield problem


def run_correct(problem):
    results = {}
    for name, function in (problem.correct | problem.witnesses).items():
        if outputs := run(function, problem.args):
            if not all(output.isfinite().all() for output in outputs):
                raise ValueError(f"{problem.name}/{name} is not finite")
            results[name] = outputs
    return results


def choose_correct(problem, results, seed):
    """Pick the pinned implementations, then a seeded few with distinct outputs."""
    chosen = [name for name in problem.pinned if name in results]
    others = [name for name in problem.correct if name in results]
    random.Random(f"{problem.name}{seed}").shuffle(others)
    for name in others:
        fresh = not any(identical(results[name], results[c]) for c in chosen)
        if fresh and len(chosen) < CORRECT_PER_PROBLEM:
            chosen.append(name)
    return chosen


def build_cases(problem, seed):
    runs = [timed(run_float64, problem.reference, problem.args) for _ in range(2)]
    exact, exact_seconds = min(runs, key=lambda pair: pair[1])
    results = run_correct(problem)
    standout = standout_meter(exact, list(results.values()))

    def case(name, candidate, outputs, truth, cause):
        return Case(
            name=f"{problem.name}/{name}",
            family=problem.family,
            dtype=str(problem.dtype).removeprefix("torch."),
            args=problem.args,
            reference=problem.reference,
            candidate=candidate,
            precision=problem.precision,
            truth=truth,
            cause=cause,
            outputs=outputs,
            exact=exact,
            exact_seconds=exact_seconds,
            standout=standout(outputs),
        )

    for name in choose_correct(problem, results, seed):
        yield case(name, problem.correct[name], results[name], "rounding", None)
    for name, fault in problem.faults.items():
        outputs = run(fault.candidate, problem.args)
        if outputs is None:
            continue
        faulty = case(name, fault.candidate, outputs, fault.truth, fault.cause)
        if fault.twin is None:
            # A library's own fault: another build or processor may not have it.
            if faulty.mark == "clear":
                yield faulty
        elif not identical(outputs, results[fault.twin]):
            yield faulty


def audit(problems):
    """Check that no correct implementation would be clear against the others."""
    scores = {}
    for problem in problems:
        exact = run_float64(problem.reference, problem.args)
        results = run_correct(problem)
        for name in problem.correct.keys() & results.keys():
            others = [outputs for key, outputs in results.items() if key != name]
            meter = standout_meter(exact, others)
            scores[f"{problem.name}/{name}"] = meter(results[name])
    for name, score in Counter(scores).most_common(12):
        print(f"{score:8.2f}  {name}")
    failures = sum(score >= CLEAR_FACTOR for score in scores.values())
    print(f"audit: {failures} of {len(scores)} correct implementations stand out")
    return failures == 0
