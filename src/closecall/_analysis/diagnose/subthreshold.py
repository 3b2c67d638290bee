"""Faults that fit inside the error bound, and that show all the same."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..._core.finding import Finding
from ..._core.formats import FLOAT32, Format
from ..._core.thresholds import explains
from ..._program.chunks import first_rows
from ..._program.execute import evaluate
from ..._program.ir import Program
from ..._program.tensors import finite, widen
from ..error_model.estimate import SamplingPlan
from ..error_model.noise import round_to
from ..measure.measurement import Measurement
from ..measure.sampling import FIRST_SAMPLES, error_bounds
from . import legal_roundings, matrix_units
from .failure import FailedOutput, Hypothesis, Series
from .hypotheses import accumulators, constants, formulas, padding, terms
from .matched_filter import MatchedFilter, WhitenedResidual
from .narrow_steps import unlike_narrow_steps
from .signatures import wrong_choice

# Calibrated: trees and short loops have less relative error, and leave a fault no room that anyone
# would mind.
_QUIET = 16 * FLOAT32.eps
# Calibrated: an average over fewer elements than this sees little that the largest of them does
# not.
_MIN_ELEMENTS = 256
# Calibrated: float32 steps tip a few values in a thousand over to the next 16-bit number. No trace
# is beyond luck in a handful.
_MIN_MISROUNDED_SHARE, _MIN_MISROUNDED = 0.005, 6
# Budget: a pass may take this much more work, a few tenths of a second, for no fewer than 12
# replays.
_MAX_WORK, _MIN_REPLAYS = 2**27, 12
# Budget: outputs share their steps, so the noisiest few stand for the rest.
_MAX_OUTPUTS = 3
_Family = Callable[[FailedOutput], Iterable[Series]]

# Derived: amplitudes that are nearer to one fault than to none, or to two.
_LEAST, _MOST = 0.5, 1.5
# Calibrated: a replay that leaves less than this share of the error's energy rounds much as the
# kernel does.
_CLOSE = 0.5
# Calibrated: a fault is part of the error, so one with this many times its energy is not there.
_TOO_LARGE = 2.0


def subthreshold_fault(passed: Measurement) -> tuple[int, Finding] | None:
    """The output that has it, and the fault."""
    for index, pair in enumerate(zip(passed.program.outputs, passed.actual, strict=True)):
        finding = wrong_choice(*pair, passed.config)
        if finding and finding.firm:
            return index, finding
    if not (found := matrix_units.of_pass(passed) or _in_the_steps(passed)):
        return None
    finding = matrix_units.unless_mimicked(passed, *found)
    return (found[0], finding) if finding else None


def _in_the_steps(passed: Measurement) -> tuple[int, Finding] | None:
    sharper = _beyond_strict(passed)
    if sharper and (finding := unlike_narrow_steps(sharper, passed.contract)):
        figures = sharper.difference(sharper.worst_output).figures
        shown = {key: figures[key] for key in ("relative_error", "worst")}
        return sharper.worst_output, _small(finding, shown)
    # The slow hypotheses have just been tried, if there was a search for reproductions.
    return _in_an_average(passed, _QUICK if sharper else _ALL)


def _small(finding: Finding, figures: dict[str, Any]) -> Finding:
    finding = finding.with_facts(**figures)
    return finding.with_note("small_fault") if finding.is_fault else finding


def _beyond_strict(passed: Measurement) -> Measurement | None:
    """Room for 16-bit steps is wide enough for a fault, if the kernel does not take it."""
    if not passed.has_room_for_narrow_steps:
        return None
    sharper = passed.strict_sample
    if sharper is None or sharper.passes or passed.config.formats[sharper.worst_output] is None:
        return None
    return sharper


def _in_an_average(
    passed: Measurement, families: tuple[_Family, ...]
) -> tuple[int, Finding] | None:
    work_left = _MAX_WORK
    for index, format in _noisy_outputs(passed)[:_MAX_OUTPUTS]:
        program, actual = _affordable_part(passed, index)
        if program.work * _MIN_REPLAYS > work_left or not _is_misrounded(program, actual, format):
            continue
        config = replace(passed.config, formats=[format])
        is_few = actual.numel() < _MIN_ELEMENTS  # to pool the sigma of one sample
        (bound,) = error_bounds(
            program, config, SamplingPlan(FIRST_SAMPLES if is_few else 1, thorough=False)
        )
        failure = FailedOutput(program, actual, bound, config)
        failure.work_left = work_left
        if finding := _detected_fault(failure, families):
            return index, _small(finding, {"relative_error": passed.stats[index].relative_error})
        work_left = failure.work_left
    return None


def _noisy_outputs(passed: Measurement) -> list[tuple[int, Format]]:
    """Those with room for a fault, the noisiest first."""
    program, stats = passed.program, passed.stats
    if all(value.size < _MIN_ELEMENTS for value in (*program.leaves, *program.outputs)):
        return []
    outputs = enumerate(passed.config.formats)
    noisy = [(i, format) for i, format in outputs if format and stats[i].relative_error > _QUIET]
    if not noisy or any(v.dtype.is_complex for n in program.nodes for v in (*n.inputs, *n.results)):
        return []
    return sorted(noisy, key=lambda output: -stats[output[0]].rms_z)


def _affordable_part(passed: Measurement, index: int) -> tuple[Program, Tensor]:
    """The first rows of a large output; but all of it, if long sums leave few results in them."""
    program, actual = Program([passed.program.outputs[index]]), passed.actual[index]
    if (
        passed.config.is_large
        and (part := first_rows(program)).program.outputs[0].size >= _MIN_ELEMENTS
    ):
        return part.program, part.take([actual])[0]
    return program, actual


def _is_misrounded(program: Program, actual: Tensor, format: Format) -> bool:
    (exact,) = evaluate(program)
    count = int(((round_to(widen(actual), format) - round_to(exact, format)).abs() > 0).sum())
    return count >= max(_MIN_MISROUNDED, _MIN_MISROUNDED_SHARE * actual.numel())


def _each_alone(family: Callable[[FailedOutput], Iterable[Hypothesis]]) -> _Family:
    return lambda failure: ([hypothesis] for hypothesis in family(failure))


def _accumulators(failure: FailedOutput) -> Iterable[Hypothesis]:
    is_half = failure.bound.format is not None and failure.bound.format.is_half
    return accumulators.long_narrow_accumulators(failure) if is_half else ()


# None has a free number: that the error has the very size of the fault is half of the evidence.
_QUICK: tuple[_Family, ...] = (
    _each_alone(formulas.other_gelus),
    constants.wrong_counts,
    constants.wrong_epsilons,
    legal_roundings.narrow_terms,
    terms.lost_tail_series,
    padding.padded_lanes,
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
    best = min(detections, key=lambda each: each.match.unexplained_share, default=None)
    if best is None or not _is_confirmed(best.match):
        return None
    match, finding = best.match, best.hypothesis.finding
    facts = {"amplitude": match.amplitude, "elements": failure.actual.numel()}
    if is_firm := explains(match.unexplained_share):
        facts = {"explained": 1 - match.unexplained_share}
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
            is_present = _LEAST < match.amplitude < _MOST and (
                not is_loss or explains(match.unexplained_share)
            )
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
        and not any(map(match.could_be, _legal_amplitudes(match)))
        and match.is_beyond_summation_bias()
    )


def _legal_amplitudes(match: MatchedFilter) -> Iterator[float]:
    """The amplitudes that correct kernels would show."""
    residual, failure = match.residual, match.residual.failure
    for changes in legal_roundings.roundings(failure):
        if (output := failure.predict(changes)) is not None:
            amplitude = match.amplitude_of(residual.shown_by(_on_origin(residual, output)))
            yield amplitude
            # It has roundings that the kernel may lack.
            if residual.origin is not failure.bound.exact:
                yield -amplitude
    for changes in legal_roundings.whole_kernels(failure):
        if (output := failure.predict(changes)) is not None:
            yield match.amplitude_of(residual.shown_by(output))
