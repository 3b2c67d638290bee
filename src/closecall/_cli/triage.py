"""`closecall triage`: its options. The work is imported only when it runs."""

import gc
from typing import Annotated

import typer

from .options import (
    BaselineOption,
    CasesOption,
    DeselectOption,
    JsonOption,
    MarkdownOption,
    OverridesOption,
)


def triage(
    logs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LOG]...",
            help="Logs, JUnit XML, pasted text, closecall's JSON results, or folders and archives"
            " of them. With none, or with -, standard input.",
        ),
    ] = None,
    baseline: BaselineOption = None,
    markdown: MarkdownOption = None,
    cases: CasesOption = None,
    deselect: DeselectOption = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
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
