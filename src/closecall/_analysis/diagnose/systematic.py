"""Faults that no one element shows, and that stand out in an average over many."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ..._verdict import Finding
from ..error_model.noise import finite
from . import legal_roundings
from .failure import Case, Guess, Series
from .hypotheses import accumulators, formulas, lost_terms, plain_loops, slips
from .matched_filter import Meter, Trace
from .search import MAX_LEFT

Family = Callable[[Case], Iterable[Series]]

# Amplitudes that are nearer to one fault than to none, or to two.
_LEAST, _MOST = 0.5, 1.5
# A replay that leaves less than this share of the error's energy rounds much as the kernel does.
_CLOSE = 0.5
# A fault is part of the error, so one with this many times its energy is not there.
_TOO_LARGE = 2.0


def _each_alone(family: Callable[[Case], Iterable[Guess]]) -> Family:
    return lambda case: ([guess] for guess in family(case))


def _accumulators(case: Case) -> Iterable[Guess]:
    is_half = case.gauge.format is not None and case.gauge.format.is_half
    is_forbidden = is_half and not case.terms.contract.narrow_partial_sums
    return accumulators.long_guesses(case) if is_forbidden else ()


# None has a free number: that the error has the very size of the fault is half of the evidence.
QUICK: tuple[Family, ...] = (
    _each_alone(formulas.twin_guesses),
    slips.counts,
    slips.epsilons,
    plain_loops.narrow_terms,
    lost_terms.series,
)
ALL = (*QUICK, _each_alone(_accumulators))


@dataclass(frozen=True)
class _Suspect:
    guess: Guess
    trace: Trace


def fault(case: Case, families: tuple[Family, ...]) -> Finding | None:
    meter = _from_nearest_origin(case)
    if not meter.energy:
        return None
    suspects = list(_suspects(meter, (series for family in families for series in family(case))))
    best = min(suspects, key=lambda each: each.trace.left, default=None)
    if best is None or not _is_confirmed(best.trace):
        return None
    trace, finding = best.trace, best.guess.finding
    facts = {"amplitude": trace.amplitude, "elements": case.actual.numel()}
    if is_firm := trace.left < MAX_LEFT:
        facts = {"explained": 1 - trace.left}
    return replace(finding, firm=is_firm, facts=finding.facts | facts)


def _from_nearest_origin(case: Case) -> Meter:
    """Rounding that can be replayed is taken off first, since it is then no noise."""
    meter = Meter(case, case.gauge.exact)
    outputs = (case.predict(changes) for changes in legal_roundings.whole_kernels(case))
    meters = [Meter(case, output) for output in outputs if output is not None]
    closer = [each for each in meters if each.energy < _CLOSE * meter.energy]
    return min(closer, key=lambda each: each.energy, default=meter)


def _suspects(meter: Meter, all_series: Iterable[Series]) -> Iterator[_Suspect]:
    case = meter.case
    for series in all_series:
        for guess in series:
            if case.work_left <= 0:
                return
            if (output := case.predict(guess.changes)) is None:
                break
            is_loss = guess.finding.kind == "precision-loss"
            if not is_loss:  # it is added to the origin's rounding, and does not replace it
                output = _on_origin(meter, output)
            trace = Trace(meter, output)
            if float(trace.direction.square().sum()) > _TOO_LARGE * meter.energy:
                break
            # A loss rounds in part as a correct kernel does, so only a full match tells.
            is_present = _LEAST < trace.amplitude < _MOST and (not is_loss or trace.left < MAX_LEFT)
            if is_present and trace.is_beyond_luck():
                yield _Suspect(guess, trace)


def _on_origin(meter: Meter, output: Tensor) -> Tensor:
    return meter.origin + finite(output - meter.case.gauge.exact)


def _is_confirmed(trace: Trace) -> bool:
    return (
        trace.could_be(1.0)
        # Whatever the fault does besides scaling the output must be there too.
        and replace(trace, ignores_factor=True).could_be(1.0)
        and trace.is_beyond_shared_noise()
        and not any(map(trace.could_be, _innocent(trace)))
        and trace.is_beyond_drift()
    )


def _innocent(trace: Trace) -> Iterator[float]:
    """The amplitudes that correct kernels would show."""
    meter, case = trace.meter, trace.meter.case
    for changes in legal_roundings.roundings(case):
        if (output := case.predict(changes)) is not None:
            amplitude = trace.amplitude_of(meter.shown_by(_on_origin(meter, output)))
            yield amplitude
            if meter.origin is not case.gauge.exact:  # it has roundings that the kernel may lack
                yield -amplitude
    for changes in legal_roundings.whole_kernels(case):
        if (output := case.predict(changes)) is not None:
            yield trace.amplitude_of(meter.shown_by(output))
