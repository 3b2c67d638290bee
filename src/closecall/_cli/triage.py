"""`closecall triage`: its options. The work is imported only when it runs."""

import gc
from typing import Annotated

import typer


def triage(
    logs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LOG]...",
            help="Logs, JUnit XML, pasted text, closecall's JSON results, or folders and archives"
            " of them. With none, or with -, standard input.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="An earlier --json result. Show only what is new, changed or fixed.",
        ),
    ] = None,
    markdown: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write Markdown, for an issue or a CI summary."),
    ] = None,
    cases: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the failed tests as category,class,test lines."),
    ] = None,
    deselect: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Write the arguments with which pytest @FILE skips the failed tests.",
        ),
    ] = None,
    overrides: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the toleranceOverride entries of merged sweeps."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Sort the failures in logs into probable causes.

    It prints a table. To print one of the files below instead, give - as its name.

    Exit status: 0 no failure; 1 any failure (with --baseline, a new or worse one); 2 an unusable
    input; 3 an internal error.
    """
    # Triage makes many small objects and no cycles; looking for some takes a tenth of its time.
    gc.set_threshold(100_000)
    from .reports import Reports
    from .triage_run import run

    files = {"markdown": markdown, "cases": cases, "deselect": deselect, "overrides": overrides}
    raise typer.Exit(run(logs or [], Reports.of("triage", baseline, as_json, **files)))
