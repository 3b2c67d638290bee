"""Faults that no one element shows, and that stand out in an average over many."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ..._verdict import Finding
from ..error_model.noise import finite
from . import legal_roundings
from .failure import FailedOutput, Hypothesis, Series
from .hypotheses import accumulators, formulas, lost_terms, plain_loops, slips
from .matched_filter import MatchedFilter, WhitenedResidual
from .search import MAX_LEFT

_Family = Callable[[FailedOutput], Iterable[Series]]

# Amplitudes that are nearer to one fault than to none, or to two.
_LEAST, _MOST = 0.5, 1.5
# A replay that leaves less than this share of the error's energy rounds much as the kernel does.
_CLOSE = 0.5
# A fault is part of the error, so one with this many times its energy is not there.
_TOO_LARGE = 2.0


def _each_alone(family: Callable[[FailedOutput], Iterable[Hypothesis]]) -> _Family:
    return lambda failure: ([hypothesis] for hypothesis in family(failure))


def _accumulators(failure: FailedOutput) -> Iterable[Hypothesis]:
    is_half = failure.bound.format is not None and failure.bound.format.is_half
    is_forbidden = is_half and not failure.config.contract.narrow_partial_sums
    return accumulators.long_narrow_accumulators(failure) if is_forbidden else ()


# None has a free number: that the error has the very size of the fault is half of the evidence.
_QUICK: tuple[_Family, ...] = (
    _each_alone(formulas.other_gelus),
    slips.wrong_counts,
    slips.wrong_epsilons,
    plain_loops.narrow_terms,
    lost_terms.lost_tail_series,
)
_ALL = (*_QUICK, _each_alone(_accumulators))


@dataclass(frozen=True)
class _Detection:
    hypothesis: Hypothesis
    match: MatchedFilter


def _detected_fault(failure: FailedOutput, families: tuple[_Family, ...]) -> Finding | None:
    residual = _from_nearest_origin(failure)
    if not residual.energy:
        return None
    detections = list(
        _detections(residual, (series for family in families for series in family(failure)))
    )
    best = min(detections, key=lambda each: each.match.left, default=None)
    if best is None or not _is_confirmed(best.match):
        return None
    match, finding = best.match, best.hypothesis.finding
    facts = {"amplitude": match.amplitude, "elements": failure.actual.numel()}
    if is_firm := match.left < MAX_LEFT:
        facts = {"explained": 1 - match.left}
    return replace(finding, firm=is_firm, facts=finding.facts | facts)


def _from_nearest_origin(failure: FailedOutput) -> WhitenedResidual:
    """Rounding that can be replayed is taken off first, since it is then no noise."""
    residual = WhitenedResidual(failure, failure.bound.exact)
    outputs = (failure.predict(changes) for changes in legal_roundings.whole_kernels(failure))
    residuals = [WhitenedResidual(failure, output) for output in outputs if output is not None]
    closer = [each for each in residuals if each.energy < _CLOSE * residual.energy]
    return min(closer, key=lambda each: each.energy, default=residual)


def _detections(residual: WhitenedResidual, all_series: Iterable[Series]) -> Iterator[_Detection]:
    failure = residual.failure
    for series in all_series:
        for hypothesis in series:
            if failure.work_left <= 0:
                return
            if (output := failure.predict(hypothesis.changes)) is None:
                break
            is_loss = hypothesis.finding.kind == "precision-loss"
            if not is_loss:  # it is added to the origin's rounding, and does not replace it
                output = _on_origin(residual, output)
            match = MatchedFilter(residual, output)
            if float(match.direction.square().sum()) > _TOO_LARGE * residual.energy:
                break
            # A loss rounds in part as a correct kernel does, so only a full match tells.
            is_present = _LEAST < match.amplitude < _MOST and (not is_loss or match.left < MAX_LEFT)
            if is_present and match.is_beyond_luck():
                yield _Detection(hypothesis, match)


def _on_origin(residual: WhitenedResidual, output: Tensor) -> Tensor:
    return residual.origin + finite(output - residual.failure.bound.exact)


def _is_confirmed(match: MatchedFilter) -> bool:
    return (
        match.could_be(1.0)
        # Whatever the fault does besides scaling the output must be there too.
        and replace(match, ignores_factor=True).could_be(1.0)
        and match.is_beyond_shared_noise()
        and not any(map(match.could_be, _innocent(match)))
        and match.is_beyond_summation_bias()
    )


def _innocent(match: MatchedFilter) -> Iterator[float]:
    """The amplitudes that correct kernels would show."""
    residual, failure = match.residual, match.residual.failure
    for changes in legal_roundings.roundings(failure):
        if (output := failure.predict(changes)) is not None:
            amplitude = match.amplitude_of(residual.shown_by(_on_origin(residual, output)))
            yield amplitude
            if (
                residual.origin is not failure.bound.exact
            ):  # it has roundings that the kernel may lack
                yield -amplitude
    for changes in legal_roundings.whole_kernels(failure):
        if (output := failure.predict(changes)) is not None:
            yield match.amplitude_of(residual.shown_by(output))
