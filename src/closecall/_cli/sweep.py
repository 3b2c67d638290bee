"""`closecall sweep`: its options. The work is imported only when it runs."""

from typing import Annotated

import typer

from .._workflows.sweep.plan import DEFAULT_PRECISION
from .options import (
    BaselineOption,
    CasesOption,
    DeselectOption,
    JsonOption,
    MarkdownOption,
    OverridesOption,
    PrecisionOption,
)


def sweep(
    device: Annotated[
        str, typer.Option(metavar="NAME", help="The device under test, such as cuda.")
    ] = "cpu",
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The compiler under test: inductor, onnxruntime, iree, or module:function for a"
            " function like torch.compile.",
        ),
    ] = None,
    ops: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="OpInfo names, such as addmm,linear. If left out, all."),
    ] = None,
    dtypes: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Such as float16,bfloat16. If left out, float32."),
    ] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Check the backward pass too.")
    ] = False,
    samples: Annotated[
        str,
        typer.Option(
            metavar="N|all", help="How many of OpInfo's samples to take for each op and dtype."
        ),
    ] = "20",
    only: Annotated[
        str | None,
        typer.Option(metavar="TEST", help="Run one sample alone, such as sum/float32/long."),
    ] = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="After this long a kernel counts as hung. If left out, 60; or 300 for the three"
            " named compilers.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Processes on this machine. If left out, one a core, as memory allows.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, not on this machine."),
    ] = None,
    shard: Annotated[
        str,
        typer.Option(
            metavar="I/N", help="Run part I of N. closecall triage merges the --json results."
        ),
    ] = "1/1",
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Do not resume an interrupted sweep; start over.")
    ] = False,
    baseline: BaselineOption = None,
    markdown: MarkdownOption = None,
    cases: CasesOption = None,
    deselect: DeselectOption = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Judge every PyTorch operator on a device or a compiler.

    It prints the failures by root cause. To print one of the files below instead, give - as its
    name.

    Exit status: 0 all is rounding; 1 any other verdict (with --baseline, a new or worse one); 2 an
    unusable input; 3 an internal error.
    """
    from .reports import Reports
    from .sweep_run import SweepOptions, run

    options = SweepOptions(
        device, backend, ops, dtypes, gradients, samples, only, precision, timeout, shard
    )
    files = {"markdown": markdown, "cases": cases, "deselect": deselect, "overrides": overrides}
    reports = Reports.of("sweep", baseline, as_json, **files)
    raise typer.Exit(run(options, reports, scheduler, workers, fresh))
