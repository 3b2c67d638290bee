"""Faults that fit inside the envelope, and that show all the same."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._arrays.compare import location
from ..._core.formats import FLOAT32, Format
from ..._program.chunks import sample
from ..._program.execute import evaluate, widen
from ..._program.ir import Program
from ..._verdict import Finding
from ..error_model.estimate import Effort
from ..error_model.noise import round_to
from ..measure.measurement import Examination
from ..measure.sampling import FIRST_LANES, Terms, gauges
from . import systematic
from .causes import fingerprint
from .failure import Case
from .indices import wrong_choice

# Trees and short loops have less relative error, and leave a fault no room that anyone would mind.
_QUIET = 16 * FLOAT32.eps
# An average over fewer elements than this sees little that the largest of them does not.
_MIN_ELEMENTS = 256
# Float32 steps tip a few values in a thousand over to the next 16-bit number. No trace is beyond
# luck in a handful.
_MIN_MISROUNDED_SHARE, _MIN_MISROUNDED = 0.005, 6
# A pass may take this much more work, a few tenths of a second, for no fewer than 12 replays.
_MAX_WORK, _MIN_REPLAYS = 2**27, 12
# Outputs share their steps, so the noisiest few stand for the rest.
_MAX_OUTPUTS = 3


def fault(passed: Examination) -> tuple[int, Finding] | None:
    """The output that has it, and the fault."""
    for index, pair in enumerate(zip(passed.program.outputs, passed.actual, strict=True)):
        finding = wrong_choice(*pair, passed.terms)
        if finding and finding.firm:
            return index, finding
    sharper = _beyond_strict(passed)
    if sharper and (finding := fingerprint(sharper, passed.terms.contract)):
        figures = location.figures(sharper.difference(sharper.worst_output))
        shown = {key: figures[key] for key in ("relative_error", "worst")}
        return sharper.worst_output, _small(finding, shown)
    # The slow guesses have just been tried, if there was a search for fingerprints.
    return _in_an_average(passed, systematic.QUICK if sharper else systematic.ALL)


def _small(finding: Finding, figures: dict[str, Any]) -> Finding:
    return replace(finding, facts=finding.facts | figures | {"notes": [{"finding": "small_fault"}]})


def _beyond_strict(passed: Examination) -> Examination | None:
    """Room for 16-bit steps is wide enough for a fault, if the kernel does not take it."""
    if not passed.has_room_for_narrow_steps:
        return None
    sharper = _strict_sample(passed) if passed.terms.is_large else passed.strict
    if sharper is None or sharper.passes or passed.terms.formats[sharper.worst_output] is None:
        return None
    return sharper


def _strict_sample(passed: Examination) -> Examination | None:
    part, terms = sample(passed.program), passed.terms
    contract = replace(terms.contract, intermediates="wide")
    strict = Terms.of(part.program, contract, terms.formats, terms.seed)
    if strict.is_large:
        return None
    return Examination.of(part.program, part.take(passed.actual), None, strict)


def _in_an_average(
    passed: Examination, families: tuple[systematic.Family, ...]
) -> tuple[int, Finding] | None:
    work_left = _MAX_WORK
    for index, format in _noisy_outputs(passed)[:_MAX_OUTPUTS]:
        program, actual = _affordable_part(passed, index)
        if program.work * _MIN_REPLAYS > work_left or not _is_misrounded(program, actual, format):
            continue
        terms = replace(passed.terms, formats=[format])
        is_few = actual.numel() < _MIN_ELEMENTS  # to pool the sigma of one lane
        (gauge,) = gauges(program, terms, Effort(FIRST_LANES if is_few else 1, thorough=False))
        case = Case(program, actual, gauge, terms)
        case.work_left = work_left
        if finding := systematic.fault(case, families):
            return index, _small(finding, {"relative_error": passed.tallies[index].relative_error})
        work_left = case.work_left
    return None


def _noisy_outputs(passed: Examination) -> list[tuple[int, Format]]:
    """Those with room for a fault, the noisiest first."""
    program, tallies = passed.program, passed.tallies
    if all(value.size < _MIN_ELEMENTS for value in (*program.leaves, *program.outputs)):
        return []
    outputs = enumerate(passed.terms.formats)
    noisy = [(i, format) for i, format in outputs if format and tallies[i].relative_error > _QUIET]
    if not noisy or any(v.dtype.is_complex for n in program.nodes for v in (*n.inputs, *n.results)):
        return []
    return sorted(noisy, key=lambda output: -tallies[output[0]].rms_z)


def _affordable_part(passed: Examination, index: int) -> tuple[Program, Tensor]:
    """The first rows of a large output; but all of it, if long sums leave few results in them."""
    program, actual = Program([passed.program.outputs[index]]), passed.actual[index]
    if passed.terms.is_large and (part := sample(program)).program.outputs[0].size >= _MIN_ELEMENTS:
        return part.program, part.take([actual])[0]
    return program, actual


def _is_misrounded(program: Program, actual: Tensor, format: Format) -> bool:
    (exact,) = evaluate(program)
    count = int(((round_to(widen(actual), format) - round_to(exact, format)).abs() > 0).sum())
    return count >= max(_MIN_MISROUNDED, _MIN_MISROUNDED_SHARE * actual.numel())
