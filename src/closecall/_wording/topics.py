"""The table of things that a verdict can say, and the small phrases that they share."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

# A verdict's evidence, with its `Where` as a dict under "where".
Facts = Mapping[str, Any]


class Words(NamedTuple):
    summary: str  # one sentence
    advice: str | None = None  # what to do next


TOPICS: dict[str, Callable[[Facts], Words]] = {}


def topic(function: Callable[[Facts], Words]) -> Callable[[Facts], Words]:
    """Register the wording for the findings whose topic is this function's name."""
    TOPICS[function.__name__] = function
    return function


def number(value: complex, digits: int = 2) -> str:
    """1.2e-5 rather than 1.2e-05, and 1,400 rather than 1.4e+03."""
    if isinstance(value, complex):
        return f"{value:.{digits}g}"
    if isinstance(value, int) or 10**digits - 0.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def share(value: float) -> str:
    """A relative size: in percent where that reads well."""
    readable = math.isfinite(value) and 1e-3 <= abs(value) < 10
    if readable:
        return f"{number(100 * value)}%"
    return f"{number(value)} times" if 10 <= value < math.inf else number(value)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def short_path(file: str) -> str:
    """From the working folder, if it lies under that."""
    with suppress(ValueError, OSError):
        return str(Path(file).relative_to(Path.cwd()))
    return file
