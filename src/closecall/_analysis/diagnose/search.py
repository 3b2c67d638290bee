"""Replay concrete faults, and see which of them gives the observed output."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._verdict import Finding
from ..error_model.noise import finite
from .failure import Case, Guess
from .hypotheses import (
    accumulators,
    constants,
    formulas,
    intermediates,
    lost_terms,
    miscounted,
    mutations,
    narrow_loops,
    operands,
)
from .likeness import is_as_even, looks_like

Families = tuple[Callable[[Case], Iterable[Guess]], ...]


def _wrong_steps(case: Case) -> Iterator[Guess]:
    """One family, so that the rarer faults get only the work that the constants leave."""
    yield from constants.guesses(case)
    yield from constants.added_epsilons(case)
    yield from mutations.guesses(case)


# The likeliest and the cheapest come first, since the work is limited.
_FAMILIES: Families = (
    operands.guesses,
    formulas.twin_guesses,
    formulas.epsilon_guesses,
    intermediates.broad_guesses,
    formulas.unstable_guesses,
    narrow_loops.guesses,
    accumulators.guesses,
    lost_terms.guesses,
    miscounted.guesses,
    intermediates.site_guesses,
    _wrong_steps,
)
# These have no free number, and no way to mimic the rounding that a correct kernel may do.
UNMISTAKABLE: Families = (
    formulas.twin_guesses,
    accumulators.long_guesses,
    lost_terms.guesses,
    miscounted.guesses,
    intermediates.foreign_guesses,
)
# A fingerprint leaves less than this share of the error, or only what rounding may leave.
MAX_LEFT, _MAX_LEFT_TO_ROUNDING = 0.3, 0.7
# A factor fitted to the wrong step can take up three quarters of a smooth error.
_MAX_LEFT_OF_FIT = 0.1
# A wrong guess leaves a share r of an error in n elements by a chance of about r^n, and a
# hundred guesses are tried.
_MAX_CHANCE = 1e-3
# Only elements that are off by more than this many sigma count, and none as more than 52 bits.
_TELLING_Z, _SMALLEST_SHARE = 2.0, 2.0**-52
# Two TF32 runs of roberta-base correlate by 0.2 to 0.5, and one run with the mean of five by
# 0.4 or more. A wrong GELU of that size gave under 0.1.
_DRAWS, _MIN_DRAWN_CORRELATION = 5, 0.2
# A correlation counts beyond this floor, and beyond so many times what chance gives.
_MIN_CORRELATION, _CORRELATION_SIGMAS, _OPPOSED_SIGMAS = 0.25, 4.0, 2.5
# Two draws of one fault, or two widths of one accumulator, differ by less than this.
_SIZE_RATIO = 2.5
# Two draws of one fault fit the same output this differently: in correlation, and in log(left).
_SAME_CORRELATION, _SAME_LEFT = 0.1, 0.3


@dataclass(frozen=True)
class Trial:
    guess: Guess
    left: float  # the share of the error that remains
    correlation: float
    ratio: float  # of the error to the predicted one
    is_alike: bool
    is_no_accident: bool
    is_related: bool


class Trials:
    """Every guess that was tried. They stop once one leaves only rounding."""

    def __init__(self, case: Case, families: Families = _FAMILIES) -> None:
        self.case, self._families = case, families
        self.tried: list[Trial] = []
        self._complete: Trial | None = None
        for guess in self._guesses():
            if (output := case.predict(guess.changes)) is not None and self._try(guess, output):
                break

    def _guesses(self) -> Iterator[Guess]:
        for done, family in enumerate(self._families):
            # No family may take more than half of what is left, unless it is the last.
            reserve = self.case.work_left / 2 if done < len(self._families) - 1 else 0
            for guess in family(self.case):
                yield guess
                if self.case.is_costly and self.partial_match():
                    return
                if self.case.work_left < reserve:
                    break

    def _try(self, guess: Guess, output: Tensor) -> bool:
        case = self.case
        z = case.in_sigma(case.stored(output))
        size, rest = z.norm().item(), (case.z - z).abs()
        if not size:
            return False
        left, ratio = rest.norm().item() / case.size, case.size / size
        correlation, needed = _correlation(z, case.z), self._correlation_by_chance
        is_alike = (
            guess.finding.kind == "precision-loss"
            and not guess.repeats_exactly
            and _is_near(ratio)
            and _is_near(case.relative_error / case.relative_error_of(case.stored(output)))
            and looks_like(case.z, z[None], case.gauge.exact)
            and is_as_even(case.z, z, case.actual.shape)
        )
        if is_alike and guess.redraw and correlation < 1 - MAX_LEFT**2:
            correlation, expected = self._against_draws(z, guess.redraw)
            needed = min(needed, max(expected / 2, _MIN_DRAWN_CORRELATION))
        is_real = left < _MAX_LEFT_TO_ROUNDING and self._is_no_accident(guess, rest)
        trial = Trial(guess, left, correlation, ratio, is_alike, is_real, correlation > needed)
        self.tried.append(trial)
        only_rounding = rest.max() <= case.gauge.limit and rest.square().mean() <= 2
        if only_rounding and is_real:
            self._complete = trial
        return self._complete is not None and self._complete.left < MAX_LEFT

    @cached_property
    def _correlation_by_chance(self) -> float:
        freedom = min(self.case.freedom, self.case.gauge.freedom)
        return max(_MIN_CORRELATION, _CORRELATION_SIGMAS / math.sqrt(freedom))

    def _against_draws(self, first: Tensor, redraw: Callable[[int], Any]) -> tuple[float, float]:
        """How the error correlates with the mean of several draws, and how one more draw would."""
        outputs = (self.case.predict(redraw(draw)) for draw in range(1, _DRAWS))
        draws = [first, *(self.case.in_sigma(each) for each in outputs if each is not None)]
        total = torch.stack(draws).sum(0)
        expected = sum(_correlation(total - each, each) for each in draws) / len(draws)
        return _correlation(total, self.case.z), expected

    def _is_no_accident(self, guess: Guess, rest: Tensor) -> bool:
        size = self.case.z.abs()
        # Under a contract that is too tight, one element can hold all the error, and match by luck.
        others = torch.arange(len(size)) != size.argmax()
        is_lucky = rest[others].norm() > _MAX_LEFT_TO_ROUNDING * size[others].norm()
        if is_lucky and self._families is UNMISTAKABLE:
            return False
        # Two values that round to the same number agree no better than its spacing.
        shares = (rest.maximum(self.case.spacing) / size)[size > _TELLING_Z]
        logs = shares.clamp(_SMALLEST_SHARE, 1).log()
        if len(logs) and "factor" in guess.finding.facts:  # a fitted number can match one element
            logs[logs.argmin()] = 0
        return float(logs.sum()) + guess.log_choices < math.log(_MAX_CHANCE)

    def match(self) -> Finding | None:
        """A fault that reproduces the output."""
        close = [t for t in self.tried if t.left < MAX_LEFT and t.is_no_accident]
        best = _likeliest(close, lambda trial: math.log(trial.left + _SMALLEST_SHARE), _SAME_LEFT)
        best = best or self._complete
        if best is None:
            return None
        is_rough_fit = "factor" in best.guess.finding.facts and best is not self._complete
        limit = _MAX_LEFT_OF_FIT if is_rough_fit else MAX_LEFT
        return _with(best, firm=best.left < limit, explained=1 - best.left)

    def partial_match(self) -> Finding | None:
        """A loss of precision that has the size of the error, and foretells part of it."""
        related = [t for t in self.tried if t.is_alike and t.is_related]
        best = _likeliest(related, lambda trial: -trial.correlation, _SAME_CORRELATION)
        return _with(best, firm=False, correlation=best.correlation) if best else None

    def lookalike(self) -> Finding | None:
        """A loss that cannot be reproduced, but has the size and the shape of the error."""
        # Noise is unrelated to another draw of itself, and a bias has the same sign in both.
        opposed = -max(_MIN_CORRELATION, _OPPOSED_SIGMAS / math.sqrt(self.case.freedom))
        chaotic = (t for t in self.tried if t.guess.is_chaotic)
        alike = [t for t in chaotic if t.is_alike and t.correlation > opposed]
        formulas = [t for t in alike if t.guess.finding.cause == "unstable-algorithm"]
        best = min(formulas or alike, key=lambda trial: abs(math.log(trial.ratio)), default=None)
        return _with(best, firm=False) if best else None


def _likeliest(trials: list[Trial], misfit: Callable[[Trial], float], slack: float) -> Trial | None:
    """The first that fits about as well as any: TF32 and float16, say, differ only by chance."""
    least = min(map(misfit, trials), default=0.0)
    return next((trial for trial in trials if misfit(trial) <= least + slack), None)


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(finite(torch.vdot(first / first.norm(), second / second.norm()).real))


def _is_near(ratio: float) -> bool:
    return 1 / _SIZE_RATIO < ratio < _SIZE_RATIO


def _with(trial: Trial, firm: bool, **facts: float) -> Finding:
    finding = trial.guess.finding
    return replace(finding, firm=firm, facts=finding.facts | facts)
