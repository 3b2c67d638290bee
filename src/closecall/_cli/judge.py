"""`closecall judge`: a saved output, a reference in a file, and its saved inputs."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.errors import InputError
from .._core.importing import require_torch
from .._output.results.entry import Entry
from .._output.results.outcome import Outcome
from .._precision import parse_precision
from .._verdict import Verdict, render
from . import references
from .checks import check_options
from .pages import open_page, save_page

if TYPE_CHECKING:
    from .._analysis.pipeline import Assessment
    from .._output.html.errors import ErrorField


def run(
    outcome: Outcome,
    actual: Path,
    reference: str,
    inputs: Path | None,
    precision: str | None,
    html: Path | None = None,
    save: str | None = None,
) -> None:
    folder = check_options(outcome, reference, precision, save)
    if outcome.problems:
        return
    read = filter(None, [actual, inputs, references.split(reference)[0]])
    page = open_page(outcome, html, read, f"{actual} against {reference}", has_program=True)
    assessment = None
    with outcome.using(None):
        require_torch("judging")
        assessment = _judge_files(outcome, actual, reference, inputs, precision, folder)
    if page and outcome.entries:
        (entry,) = outcome.entries
        is_drawable = assessment and assessment.measurement
        page.offer(
            0,
            entry,
            partial(_field, assessment, entry.verdict) if assessment and is_drawable else None,
        )
    save_page(outcome, html, page)


def _judge_files(
    outcome: Outcome,
    actual: Path,
    reference: str,
    inputs: Path | None,
    precision: str | None,
    folder: Path | None,
) -> "Assessment | None":
    from .._program.capture.isolation import Call
    from .._workflows.judge import judge
    from . import arguments, outputs, tensors

    given, reported = arguments.Arguments(), len(outcome.problems)
    with outcome.using(actual):
        output = outputs.unpack_output(tensors.load(actual), actual)
    if inputs is not None:
        with outcome.using(inputs):
            given = arguments.unpack_arguments(tensors.load(inputs), inputs)
    with outcome.using(reference):
        function = references.load(reference)
    if len(outcome.problems) > reported:
        return None
    at_fault: object = inputs
    assessment = None
    try:
        args, kwargs = arguments.match(given, function, inputs)
        call = Call(function, args, dict(kwargs), seed=0)
        if output.is_in_doubt:
            at_fault = reference
            expected, _ = call.run("the reference")
            at_fault = actual
            output = output.matched(expected)
        at_fault = reference
        finding, assessment = judge(output.content, call, parse_precision(precision), folder)
        verdict = render(finding)
    except InputError as error:
        outcome.add_problem(at_fault, str(error))
    except SystemExit as error:  # its status would pass for a verdict
        outcome.add_problem(reference, f"the reference called sys.exit({error.code!r})")
    else:
        outcome.entries.append(Entry(str(actual), verdict, output.dtype))
        if "save_error" in verdict.evidence:
            outcome.add_problem(folder, verdict.evidence["save_error"])
    return assessment


def _field(assessment: "Assessment", verdict: Verdict) -> "ErrorField":
    """Of the output that the verdict names, or else of the one nearest to failing."""
    from .._core.tree import label
    from .._output.html.errors import of_pieces
    from .._program.settings import replaying

    assert assessment.measurement is not None
    labels = [label(path) for path in assessment.problem.trace.paths]
    named = verdict.where.output if verdict.where else None
    index = labels.index(named) if named in labels else assessment.measurement.worst_output
    with replaying():
        field = of_pieces(
            assessment.measurement.pieces(index),
            assessment.problem.trace.program.outputs[index].shape,
        )
    return replace(field, output=labels[index])
