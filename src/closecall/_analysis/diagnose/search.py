"""Replay concrete faults, and see which of them gives the observed output."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._core.finding import Finding
from ..._core.thresholds import MAX_RESIDUAL, SAME_SIZE, explains
from ..._program.tensors import finite
from ..measure.bound import spread
from .failure import FailedOutput, Hypothesis
from .hypotheses import FAMILIES, UNMISTAKABLE, Families

# Calibrated: noise is spread over the elements at least half as evenly as its model's.
_MIN_SPREAD_SHARE = 0.5
# Calibrated: slices of this many elements are about equally noisy. If each has only one error that
# its elements share, their spread is still 0.8.
_MIN_SLICE, _MIN_EVENNESS_SHARE = 16, 0.75
# Calibrated: how much more of the error than of its model may be a smooth function of the exact
# value.
_SMOOTHNESS_MARGIN, _CHANCE_SIGMAS = 0.3, 3.0
# Derived: a replay that leaves only what rounding may leave must still give half of the error's
# energy.
_MAX_RESIDUAL_OF_ROUNDING = 0.7
# Calibrated: a factor fitted to the wrong step can take up three quarters of a smooth error.
_MAX_RESIDUAL_OF_FIT = 0.1
# Calibrated: a wrong hypothesis leaves a share r of an error in n elements by a chance of about
# r^n, and a hundred hypotheses are tried.
_MAX_CHANCE = 1e-3
# Calibrated: only elements that are off by more than this many sigma count.
_INFORMATIVE_Z = 2.0
# Derived: no element counts as more than float64's 52 bits.
_SMALLEST_SHARE = 2.0**-52
# Calibrated: two TF32 runs of roberta-base correlate by 0.2 to 0.5, and one run with the mean of
# five by 0.4 or more. A wrong GELU of that size gave under 0.1.
_DRAWS, _MIN_DRAWN_CORRELATION = 5, 0.2
# Calibrated: a correlation counts beyond this floor, and beyond so many times what chance gives.
_MIN_CORRELATION, _CORRELATION_SIGMAS, _OPPOSED_SIGMAS = 0.25, 4.0, 2.5
# Calibrated: two draws of one fault fit the same output this differently: in correlation, and in
# log(residual).
_SAME_CORRELATION, _SAME_RESIDUAL = 0.1, 0.3


@dataclass(frozen=True)
class HypothesisFit:
    hypothesis: Hypothesis
    residual: float  # the share of the error that remains
    correlation: float
    ratio: float  # of the error to the predicted one
    is_alike: bool
    is_no_accident: bool
    is_related: bool


class HypothesisSearch:
    """Every hypothesis that was tried. They stop once one leaves only rounding."""

    def __init__(self, failure: FailedOutput, families: Families = FAMILIES) -> None:
        self.failure, self._families = failure, families
        self.tried: list[HypothesisFit] = []
        self._complete: HypothesisFit | None = None
        for hypothesis in self._hypotheses():
            if (output := failure.predict(hypothesis.changes)) is not None and self._try(
                hypothesis, output
            ):
                break

    def _hypotheses(self) -> Iterator[Hypothesis]:
        for done, family in enumerate(self._families):
            # No family may take more than half of what is left, unless it is the last.
            reserve = self.failure.work_left / 2 if done < len(self._families) - 1 else 0
            for hypothesis in family(self.failure):
                yield hypothesis
                if self.failure.is_costly and self.partial_match():
                    return
                if self.failure.work_left < reserve:
                    break

    def _try(self, hypothesis: Hypothesis, output: Tensor) -> bool:
        failure = self.failure
        z = failure.in_sigma(failure.stored(output))
        size, rest = z.norm().item(), (failure.z - z).abs()
        if not size:
            return False
        residual, ratio = rest.norm().item() / failure.size, failure.size / size
        correlation, needed = _correlation(z, failure.z), self._correlation_by_chance
        is_alike = (
            hypothesis.finding.kind == "precision-loss"
            and not hypothesis.repeats_exactly
            and _is_same_size(ratio)
            and _is_same_size(
                failure.relative_error / failure.relative_error_of(failure.stored(output))
            )
            and looks_like(failure.z, z[None], failure.bound.exact)
            and is_as_even(failure.z, z, failure.actual.shape)
        )
        if is_alike and hypothesis.redraw and correlation < 1 - MAX_RESIDUAL**2:
            correlation, expected = self._against_draws(z, hypothesis.redraw)
            needed = min(needed, max(expected / 2, _MIN_DRAWN_CORRELATION))
        is_real = residual < _MAX_RESIDUAL_OF_ROUNDING and self._is_no_accident(hypothesis, rest)
        fit = HypothesisFit(
            hypothesis, residual, correlation, ratio, is_alike, is_real, correlation > needed
        )
        self.tried.append(fit)
        only_rounding = rest.max() <= failure.bound.limit and rest.square().mean() <= 2
        if only_rounding and is_real:
            self._complete = fit
        return self._complete is not None and explains(self._complete.residual)

    @cached_property
    def _correlation_by_chance(self) -> float:
        dof = min(self.failure.dof, self.failure.bound.dof)
        return max(_MIN_CORRELATION, _CORRELATION_SIGMAS / math.sqrt(dof))

    def _against_draws(self, first: Tensor, redraw: Callable[[int], Any]) -> tuple[float, float]:
        """How the error correlates with the mean of several draws, and how one more draw would."""
        outputs = (self.failure.predict(redraw(draw)) for draw in range(1, _DRAWS))
        draws = [first, *(self.failure.in_sigma(each) for each in outputs if each is not None)]
        total = torch.stack(draws).sum(0)
        expected = sum(_correlation(total - each, each) for each in draws) / len(draws)
        return _correlation(total, self.failure.z), expected

    def _is_no_accident(self, hypothesis: Hypothesis, rest: Tensor) -> bool:
        size = self.failure.z.abs()
        # Under a contract that is too tight, one element can hold all the error, and match by luck.
        others = torch.arange(len(size)) != size.argmax()
        is_lucky = rest[others].norm() > _MAX_RESIDUAL_OF_ROUNDING * size[others].norm()
        if is_lucky and self._families is UNMISTAKABLE:
            return False
        # Two values that round to the same number agree no better than its spacing.
        shares = (rest.maximum(self.failure.spacing) / size)[size > _INFORMATIVE_Z]
        logs = shares.clamp(_SMALLEST_SHARE, 1).log()
        # A fitted number can match one element.
        if len(logs) and "factor" in hypothesis.finding.facts:
            logs[logs.argmin()] = 0
        return float(logs.sum()) + hypothesis.log_choices < math.log(_MAX_CHANCE)

    def match(self) -> Finding | None:
        """A fault that reproduces the output."""
        close = [t for t in self.tried if explains(t.residual) and t.is_no_accident]
        best = _likeliest(
            close, lambda fit: math.log(fit.residual + _SMALLEST_SHARE), _SAME_RESIDUAL
        )
        best = best or self._complete
        if best is None:
            return None
        is_rough_fit = "factor" in best.hypothesis.finding.facts and best is not self._complete
        limit = _MAX_RESIDUAL_OF_FIT if is_rough_fit else MAX_RESIDUAL
        return _with(best, firm=best.residual < limit, explained=1 - best.residual)

    def partial_match(self) -> Finding | None:
        """A loss of precision that has the size of the error, and foretells part of it."""
        related = [t for t in self.tried if t.is_alike and t.is_related]
        best = _likeliest(related, lambda fit: -fit.correlation, _SAME_CORRELATION)
        return _with(best, firm=False, correlation=best.correlation) if best else None

    def lookalike(self) -> Finding | None:
        """A loss that cannot be reproduced, but has the size and the shape of the error."""
        # Noise is unrelated to another draw of itself, and a bias has the same sign in both.
        opposed = -max(_MIN_CORRELATION, _OPPOSED_SIGMAS / math.sqrt(self.failure.dof))
        chaotic = (t for t in self.tried if t.hypothesis.is_chaotic)
        alike = [t for t in chaotic if t.is_alike and t.correlation > opposed]
        formulas = [t for t in alike if t.hypothesis.finding.cause == "unstable-algorithm"]
        best = min(formulas or alike, key=lambda fit: abs(math.log(fit.ratio)), default=None)
        return _with(best, firm=False) if best else None


def _likeliest(
    fits: list[HypothesisFit], misfit: Callable[[HypothesisFit], float], slack: float
) -> HypothesisFit | None:
    """The first that fits about as well as any: TF32 and float16, say, differ only by chance."""
    least = min(map(misfit, fits), default=0.0)
    return next((fit for fit in fits if misfit(fit) <= least + slack), None)


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(finite(torch.vdot(first / first.norm(), second / second.norm()).real))


def _is_same_size(ratio: float) -> bool:
    return 1 / SAME_SIZE < ratio < SAME_SIZE


def _with(fit: HypothesisFit, firm: bool, **facts: float) -> Finding:
    finding = fit.hypothesis.finding
    return replace(finding, firm=firm, facts=finding.facts | facts)


def looks_like(z: Tensor, models: Tensor, exact: Tensor) -> bool:
    """`z` is the error in sigma, and each row of `models` is an error that a hypothesis gives."""
    if spread(z) < _MIN_SPREAD_SHARE * min(map(spread, models)):
        return False
    values = finite(exact.flatten())
    ordered, order = (values.abs() if values.is_complex() else values).sort()
    distinct = ordered[1:] != ordered[:-1]  # equal values round alike
    chance = _CHANCE_SIGMAS / math.sqrt(max(int(distinct.sum()), 1))
    allowed = max(_smoothness(model[order], distinct) for model in models[:8])
    return _smoothness(z[order], distinct) <= allowed + _SMOOTHNESS_MARGIN + chance


def is_as_even(z: Tensor, model: Tensor, shape: Sequence[int]) -> bool:
    """Whether the error is shared among the slices along each dimension as evenly as its model."""

    def evenness(errors: Tensor, dim: int) -> float:
        return spread(errors.reshape(shape).movedim(dim, 0).flatten(1).norm(dim=1))

    dims = [d for d, size in enumerate(shape) if len(z) >= _MIN_SLICE * size > _MIN_SLICE]
    return all(evenness(z, d) >= _MIN_EVENNESS_SHARE * evenness(model, d) for d in dims)


def _smoothness(ordered: Tensor, distinct: Tensor) -> float:
    """How often neighbours in value err in the same direction, beyond how often they do not."""
    signs = ordered.sgn()
    agreement = (signs[1:] * signs[:-1].conj()).real[distinct]
    return finite(agreement.sum() / torch.count_nonzero(agreement)).item()
