"""Faults that fit inside the envelope, and that show all the same."""

from dataclasses import replace

from .._formats import format_of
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
    program, actual, terms = passed.program, passed.actual, passed.terms
    formats = [format_of(value.dtype) for value in program.leaves]
    if terms.contract.intermediates != "narrow" or not any(f and f.is_half for f in formats):
        return None
    if terms.is_large:
        part = sample(program)
        program, actual = part.program, part.take(actual)
    strict = Terms.of(
        program, replace(terms.contract, intermediates="wide"), terms.formats, terms.seed
    )
    if strict.is_large:
        return None
    sharper = Examination.of(program, actual, None, strict)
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
