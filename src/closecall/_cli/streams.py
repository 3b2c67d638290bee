"""Keep standard output for the report, whatever the user's code prints."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import StringIO
from typing import TypeVar

import typer

from .._report.writing import printable

Item = TypeVar("Item")

_STDOUT, _STDERR = 1, 2


@contextmanager
def reserve_stdout() -> Iterator[StringIO]:
    """What is written to the buffer goes to standard output, and all else to standard error.

    The descriptor itself is moved, since C extensions and child processes print too. It is
    never moved back, since C buffers and atexit handlers are heard only as the process ends.
    """
    encoding = sys.stdout.encoding
    sys.stdout.flush()
    reserved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    sys.stdout = sys.stderr
    report = StringIO()
    yield report
    with (
        suppress(BrokenPipeError),  # as under `| head`
        os.fdopen(reserved, "w", encoding=encoding, errors="backslashreplace") as stdout,
    ):
        stdout.write(report.getvalue())


def warn(message: str) -> None:
    typer.echo(f"closecall: {printable(message)}", err=True)


def progress(items: Sequence[Item]) -> Iterator[Item]:
    """With a bar, if there are several and someone is watching."""
    if len(items) < 2 or not sys.stderr.isatty():
        yield from items
        return
    with typer.progressbar(items, file=sys.stderr, show_pos=True) as bar:
        yield from bar
