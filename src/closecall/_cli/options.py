"""Options that several commands take."""

from typing import Annotated

import typer

from .._precision import NAMES

PrecisionOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"The contract, which says what a correct kernel may do: {', '.join(NAMES)}."
        " Names combine, as in cuda+tf32.",
    ),
]
HtmlOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Also write a web page that shows where the errors are."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
BaselineOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="An earlier --json result. Show only what is new, changed or fixed."
    ),
]
MarkdownOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Write Markdown, for an issue or a CI summary."),
]
CasesOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Write the failed tests as category,class,test lines."),
]
DeselectOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="Write the arguments with which pytest @FILE skips the failed tests."
    ),
]
OverridesOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="Write a toleranceOverride for each swept op that is right but noisy."
    ),
]
