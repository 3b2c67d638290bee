"""How well a guess at the output accounts for a difference."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..convert import Array, widen
from .measures import norm
from .scene import Scene, finite

# A relation is accepted when less than this share of the error remains, by norm and by count.
REMAINING = 0.3
# Random errors in n values fit one free constant that well by a chance of 19% for n = 2,
# 1.2% for n = 4 and 0.006% for n = 8.
MIN_VALUES, FIRM_VALUES = 4, 8
# Weights are 1/sigma, up to this multiple of the typical one: an exact zero must not decide a fit.
_MAX_WEIGHT = 1e3
# Enough elements to rule out a wrong guess before the whole array is read.
_SAMPLE = 256


@dataclass(frozen=True)
class Guess:
    values: Array  # what `actual` would hold, for each element of the scene
    cause: str
    message_id: str
    facts: dict[str, Any]


class Fitting:
    """A scene, flattened and with NaN and infinity set aside, to try guesses against."""

    def __init__(self, scene: Scene) -> None:
        self.scene, difference = scene, scene.difference
        actual, expected = widen(difference.actual), widen(difference.expected)
        self.actual = finite(actual).ravel()
        self.expected = finite(expected).ravel()
        self.error = self.actual - self.expected
        self.wrong = difference.wrong.ravel()
        sigma = np.broadcast_to(difference.sigma, actual.shape).ravel()
        self.allowed = difference.limit * sigma
        typical = float(sigma[np.isfinite(sigma)].sum()) / sigma.size
        relative = np.nan_to_num(sigma / typical, nan=np.inf) if typical else np.ones(sigma.size)
        self.weight = 1 / np.maximum(relative, 1 / _MAX_WEIGHT)
        self.weight *= np.sqrt(scene.weight)
        self.size = self.measure(self.error)
        moved = np.flatnonzero(self.wrong if self.wrong.any() else np.abs(self.error) > sigma)
        self.sample = moved[:: max(1, len(moved) // _SAMPLE)]
        self.distinct = len(np.unique(self.expected[np.abs(self.error) > sigma][: _SAMPLE**2]))

    def measure(self, values: Array) -> float:
        return norm(values * self.weight)

    def is_promising(self, sampled: Array) -> bool:
        """Whether a guess, given only at `sample`, fits at least half of those elements."""
        left = np.abs(self.actual[self.sample] - sampled)
        return bool((left < REMAINING * np.abs(self.error[self.sample])).sum() >= len(left) / 2)

    def remaining(self, guess: Guess) -> float:
        """The share of the error that the guess leaves; 1 if it fails too many elements."""
        if not self.is_promising(guess.values[self.sample]):
            return 1.0
        left = np.abs(self.actual - guess.values)
        failed = left > np.maximum(REMAINING * np.abs(self.error), self.allowed)
        if self.scene.count(failed) > REMAINING * self.scene.count(self.wrong):
            return 1.0
        return self.measure(left) / self.size

    def is_exact(self, guess: Guess) -> bool:
        """Whether only rounding remains. Sigma moves and scales with the values."""
        left = self.actual - guess.values
        gain = max(1.0, norm(guess.values) / (norm(self.expected) or 1.0))
        return norm(left) <= gain * norm(self.allowed[np.isfinite(self.allowed)]) + self.dust

    @property
    def dust(self) -> float:
        """The rounding of this module's own arithmetic: a few float64 steps."""
        return 2.0**-50 * norm(self.actual)
