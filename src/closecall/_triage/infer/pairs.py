"""The elements that a message prints on both sides."""

import cmath
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..numbers import Values


class Pair(NamedTuple):
    actual: complex
    expected: complex
    slack: float = 0.0  # of their difference, from printing

    @property
    def error(self) -> float:
        return size(self.actual - self.expected)

    @property
    def is_finite(self) -> bool:
        return cmath.isfinite(self.actual) and cmath.isfinite(self.expected)


def size(value: complex) -> float:
    """As abs, which raises where a complex number's would overflow."""
    return math.hypot(value.real, value.imag)


def paired(actual: Values | None, expected: Values | None) -> list[Pair]:
    if actual is None or expected is None:
        return []
    if expected.is_whole and len(expected.elements) == 1:  # broadcast
        places: Iterator[tuple[int, int]] = ((i, 0) for i in range(len(actual.elements)))
    else:
        places = ((i, i) for i in range(_aligned(actual, expected)))
    return [
        Pair(actual.elements[i], expected.elements[j], actual.slack[i] + expected.slack[j])
        for i, j in places
    ]


def _aligned(actual: Values, expected: Values) -> int:
    """How many elements correspond. Lines are cut by width, so the two sides stop apart."""
    if actual.is_whole and expected.is_whole and len(actual.elements) != len(expected.elements):
        return 0
    ends = ((*side.gaps, len(side.elements)) for side in (actual, expected))
    shared = 0
    for first, second in zip(*ends, strict=False):
        shared = min(first, second)
        if first != second:
            break
    return shared
