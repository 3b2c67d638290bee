"""`closecall triage`: read, compare with the baseline, and write what was asked for."""

import sys
from dataclasses import dataclass
from pathlib import Path

import typer

from .._errors import InputError
from .._logs.reading import read_result
from .._logs.sources import STDIN
from .._logs.triage import triage
from .._report.baseline import CHANGE, against_baseline
from .._report.outcome import Outcome
from .._report.writing import STDOUT, printable
from .streams import reserve_stdout


@dataclass(frozen=True)
class Request:
    logs: list[str]
    baseline: str | None
    files: dict[str, str]  # by the option that asked for each
    as_json: bool


def run(request: Request) -> int:
    outcome = Outcome()
    warnings: list[str] = []
    text = ""
    with reserve_stdout() as stdout:
        try:
            with outcome.using(None):
                _check(request)
                warnings = _read(request, outcome)
                if request.files or not request.as_json:
                    from .triage_texts import write

                    text = write(request.files, outcome, warnings)
        except Exception as error:  # noqa: BLE001 - reported, with an exit status of its own
            outcome.add_crash(error)
        stdout.write(outcome.as_json() if request.as_json else text)
    for warning in warnings:
        typer.echo(f"closecall: warning: {printable(warning)}", err=True)
    for problem in outcome.problems:
        typer.echo(f"closecall: {printable(problem.message)}", err=True)
    if outcome.status == 1 and request.baseline is not None:
        return int(any(each.extras.get(CHANGE) in ("new", "worse") for each in outcome.entries))
    return outcome.status


def _check(request: Request) -> None:
    if not request.logs and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("name a log, or pipe one in; to paste one, give - as its name")
    if list(request.files.values()).count(STDOUT) + request.as_json > 1:
        raise InputError("only one of --json and the options given - can have standard output")
    taken = {Path(each).resolve(): "an input" for each in (*request.logs, request.baseline) if each}
    for option, file in request.files.items():
        if file != STDOUT:
            if (path := Path(file).resolve()) in taken:
                raise InputError(f"--{option} would overwrite {file}, which is {taken[path]}")
            taken[path] = f"the file for --{option}"


def _read(request: Request, outcome: Outcome) -> list[str]:
    earlier = None
    if request.baseline is not None:
        with outcome.using(request.baseline):
            earlier = read_result(request.baseline)
    ours = (*request.files.values(), request.baseline)
    warnings = triage(request.logs or [STDIN], outcome, {Path(f).resolve() for f in ours if f})
    if earlier is not None:
        outcome.entries, gone = against_baseline(outcome.entries, earlier.entries)
        # What is missing from logs that could not all be read may still be failing.
        outcome.fixed = [] if outcome.problems else gone
    return warnings
