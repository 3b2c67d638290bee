"""Faults that fit inside the envelope, and that show all the same."""

from dataclasses import replace

from .._patterns import location
from .._rounding.stages import Terms
from .._tape.split import sample
from .._verdict import Finding
from .choices import wrong_choice
from .diagnosis import fingerprint
from .examination import Examination


def fault(passed: Examination) -> tuple[int, Finding] | None:
    """The output that has it, and the fault."""
    for index, pair in enumerate(zip(passed.program.outputs, passed.actual, strict=True)):
        finding = wrong_choice(*pair, passed.terms)
        if finding and finding.firm:
            return index, finding
    return _in_unused_room(passed)


def _in_unused_room(passed: Examination) -> tuple[int, Finding] | None:
    """Room for 16-bit steps is wide enough for a fault, if the kernel does not take it."""
    terms = passed.terms
    if not passed.has_room_for_narrow_steps:
        return None
    sharper = _strict_sample(passed) if terms.is_large else passed.strict
    if sharper is None:
        return None
    index = sharper.worst_output
    if sharper.passes or terms.formats[index] is None:
        return None
    if (finding := fingerprint(sharper, terms.contract)) is None:
        return None
    figures = location.figures(sharper.difference(index))
    shown = {key: figures[key] for key in ("relative_error", "worst")}
    return index, replace(
        finding, facts=finding.facts | shown | {"notes": [{"finding": "small_fault"}]}
    )


def _strict_sample(passed: Examination) -> Examination | None:
    part, terms = sample(passed.program), passed.terms
    contract = replace(terms.contract, intermediates="wide")
    strict = Terms.of(part.program, contract, terms.formats, terms.seed)
    if strict.is_large:
        return None
    return Examination.of(part.program, part.take(passed.actual), None, strict)
