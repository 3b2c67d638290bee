"""Points at which long work can be stopped cleanly. The plugin's watchdog sets the limits."""

from collections.abc import Callable


class OverBudget(BaseException):
    """Not an Exception, so that no handler on the way takes it for an ordinary failure."""


guards: list[Callable[[int], None]] = []


def checkpoint(nbytes: int = 0) -> None:
    """Call before a step of the work, with the memory that it is about to take."""
    for guard in guards:
        guard(nbytes)
