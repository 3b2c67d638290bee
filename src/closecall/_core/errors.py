"""The exceptions that cross layers."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_LENGTH = 200  # two lines of a terminal


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause."""

    __module__ = "closecall"  # so that a traceback shows the name to catch it by


class TooLarge(InputError):
    """The work would take more memory than there is."""

    def __init__(self, purpose: str, needed: int, free: int) -> None:
        super().__init__(purpose, needed, free)

    def __str__(self) -> str:
        purpose, needed, free = self.args
        return (
            f"{purpose} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is"
            " free; judge a smaller batch or a slice of the inputs, or save both outputs and use"
            " closecall compare, which takes any size"
        )


class TraceError(Exception):
    """The reference is sound, but it cannot be recorded or replayed: `undecided`."""

    def __init__(self, reason: str, op: str | None = None) -> None:
        super().__init__(reason)
        self.op = op


def describe(error: BaseException) -> str:
    """An exception as one short line."""
    first_line = str(error).strip().partition("\n")[0]
    first_line = re.sub(r" at 0x[0-9a-fA-F]+", "", first_line)  # it would differ between runs
    if len(first_line) > _MAX_LENGTH:
        first_line = first_line[:_MAX_LENGTH] + "..."
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


@contextmanager
def ignore_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
