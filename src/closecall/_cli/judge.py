"""`closecall judge`: a saved output, a reference in a file, and its saved inputs."""

from importlib import import_module
from pathlib import Path

from .._api import judge
from .._errors import InputError, describe
from .._precision import parse
from .._report.entry import Entry
from .._report.outcome import Outcome
from . import references


def run(
    outcome: Outcome, actual: Path, reference: str, inputs: Path | None, precision: str | None
) -> None:
    # What is quick to check comes before torch, which takes seconds to import.
    with outcome.using(precision):
        parse(precision)
    with outcome.using(reference):
        references.split(reference)
    if not outcome.problems:
        with outcome.using(None):
            _require_torch()
            _judge_files(outcome, actual, reference, inputs, precision)


def _require_torch() -> None:
    try:
        import_module("torch")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            reason = "is not installed: pip install torch"
        else:
            reason = f"cannot be imported ({describe(error)})"
        raise InputError(f"judging needs PyTorch, which {reason}") from error


def _judge_files(
    outcome: Outcome, actual: Path, reference: str, inputs: Path | None, precision: str | None
) -> None:
    from .._tape.isolation import Call
    from . import arguments, outputs, tensors

    given = arguments.Arguments()
    with outcome.using(actual):
        output = outputs.unpack(tensors.load(actual), actual)
    if inputs is not None:
        with outcome.using(inputs):
            given = arguments.unpack(tensors.load(inputs), inputs)
    with outcome.using(reference):
        function = references.load(reference)
    if outcome.problems:
        return
    at_fault: object = inputs
    try:
        args, kwargs = arguments.match(given, function, inputs)
        if output.is_in_doubt:
            at_fault = reference
            expected, _ = Call(function, args, dict(kwargs), seed=0).run("the reference")
            at_fault = actual
            output = output.matched(expected)
        at_fault = reference
        verdict = judge(output.content, function, args, kwargs, precision=precision)
    except InputError as error:
        outcome.add_problem(at_fault, str(error))
    except SystemExit as error:  # its status would pass for a verdict
        outcome.add_problem(reference, f"the reference called sys.exit({error.code!r})")
    else:
        outcome.entries.append(Entry(str(actual), verdict, output.dtype))
