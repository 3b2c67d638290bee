"""Keep standard output for the report, whatever the user's code prints; and hear Ctrl-C."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import StringIO

import typer

from .._core.progress import Progress, make_room
from .._output.results.writing import printable
from .interrupts import _INTERRUPTED, deferred_during_imports

_STDOUT, _STDERR = 1, 2


@contextmanager
def reserve_stdout() -> Iterator[StringIO]:
    """What is written to the buffer goes to standard output, and all else to standard error.

    The descriptor itself is moved, since C extensions and child processes print too. It is
    never moved back, since C buffers and atexit handlers are heard only as the process ends.

    The work inside shows its progress. If Ctrl-C stops it, no report is printed.
    """
    encoding = sys.stdout.encoding
    sys.stdout.flush()
    reserved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    sys.stdout = sys.stderr
    report = StringIO()
    try:
        with deferred_during_imports(), Progress():
            yield report
    except KeyboardInterrupt:
        warn(_INTERRUPTED)
        raise  # Typer gives it the status 130
    with (
        suppress(BrokenPipeError),  # as under `| head`
        os.fdopen(reserved, "w", encoding=encoding, errors="backslashreplace") as stdout,
    ):
        stdout.write(report.getvalue())


def warn(message: str) -> None:
    make_room()
    typer.echo(f"closecall: {printable(message)}", err=True)
