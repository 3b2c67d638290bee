"""Outputs that are the right answer after one simple change: a sign, a layout or a factor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

import numpy as np

from .._arrays.convert import Array, widen
from .._verdict import Finding
from .difference import Difference
from .measures import norm

# A relation is accepted when less than this share of the error remains, by norm and by count.
REMAINING = 0.3
# Random errors in n values fit one free constant that well by a chance of 19% for n = 2,
# 1.2% for n = 4 and 0.006% for n = 8.
_MIN_VALUES, _FIRM_VALUES = 4, 8
# Weights are 1/sigma, up to this multiple of the typical one: an exact zero must not decide a fit.
_MAX_WEIGHT = 1e3
# Enough elements to rule out a wrong guess before the whole array is read.
_SAMPLE = 256
# Every order of five axes.
_MAX_PERMUTATIONS = 120
# An imaginary part that small adds only a tenth of what may remain, so it is dropped.
_NEARLY_REAL = REMAINING / 10
# Whole ratios above this are denser than bfloat16's values, so one of them always fits.
_MAX_RATIO = 128


@dataclass(frozen=True)
class _Guess:
    values: Array  # what `actual` would hold, in row-major order, in any shape
    cause: str
    topic: str
    facts: dict[str, Any]


class _Trial:
    """A difference, flattened and with NaN and infinity set aside, to try guesses against."""

    def __init__(self, difference: Difference) -> None:
        actual, expected = widen(difference.actual), widen(difference.expected)
        self.shape = actual.shape
        self.actual = np.where(np.isfinite(actual), actual, 0).ravel()
        self.expected = np.where(np.isfinite(expected), expected, 0).ravel()
        self.error = self.actual - self.expected
        self.wrong = difference.wrong.ravel()
        sigma = np.broadcast_to(difference.sigma, self.shape).ravel()
        self.allowed = difference.limit * sigma
        typical = float(sigma[np.isfinite(sigma)].sum()) / sigma.size
        relative = np.nan_to_num(sigma / typical, nan=np.inf) if typical else np.ones(sigma.size)
        self.weight = 1 / np.maximum(relative, 1 / _MAX_WEIGHT)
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

    def remaining(self, guess: _Guess) -> float:
        """The share of the error that the guess leaves; 1 if it fails too many elements."""
        if not self.is_promising(guess.values.flat[self.sample]):
            return 1.0
        left = np.abs(self.actual - guess.values.ravel())
        failed = left > np.maximum(REMAINING * np.abs(self.error), self.allowed)
        if failed.sum() > REMAINING * self.wrong.sum():
            return 1.0
        return self.measure(left) / self.size

    def is_exact(self, guess: _Guess) -> bool:
        """Whether only rounding remains. Sigma moves and scales with the values."""
        left = self.actual - guess.values.ravel()
        gain = max(1.0, norm(guess.values) / (norm(self.expected) or 1.0))
        return norm(left) <= gain * norm(self.allowed[np.isfinite(self.allowed)]) + self.dust

    @property
    def dust(self) -> float:
        """The rounding of this module's own arithmetic: a few float64 steps."""
        return 2.0**-50 * norm(self.actual)


def relation(difference: Difference) -> Finding | None:
    """A wrong sign, conjugate, layout, scale or offset that accounts for the error."""
    if not difference.error.any() or not np.isfinite(difference.error).all():
        return None
    with np.errstate(all="ignore"):
        trial = _Trial(difference)
        if not 0 < trial.size < np.inf:
            return None
        for family in (_signs, _layouts, _constants):
            scored = ((trial.remaining(guess), guess) for guess in family(trial))
            fitting = [pair for pair in scored if pair[0] < REMAINING]
            if fitting:
                remaining, guess = min(fitting, key=lambda pair: pair[0])
                exact = trial.is_exact(guess)
                if exact or trial.distinct >= _MIN_VALUES:
                    firm = exact and trial.distinct >= _FIRM_VALUES
                    facts = guess.facts | {"remaining": remaining}
                    return Finding("bug", guess.cause, guess.topic, facts, firm)
        return _reordered(trial)


def _signs(trial: _Trial) -> Iterator[_Guess]:
    yield _Guess(-trial.expected, "sign", "wrong_sign", {})
    if trial.expected.dtype.kind == "c":
        yield _Guess(trial.expected.conj(), "conjugate", "conjugated", {})


def _layouts(trial: _Trial) -> Iterator[_Guess]:
    if trial.distinct < 2:
        return
    expected = trial.expected.reshape(trial.shape)
    for order in islice(permutations(range(expected.ndim)), 1, _MAX_PERMUTATIONS):
        facts = {"order": list(order)}
        moved = expected.transpose(order)
        yield _Guess(moved, "layout", "permuted", facts | {"same": moved.shape == trial.shape})
        if moved.shape != trial.shape:
            misread = expected.reshape(moved.shape).transpose(np.argsort(order))
            yield _Guess(misread, "layout", "misread", facts)
    if expected.dtype.kind == "c" and trial.shape[-2:] == trial.shape[-1:] * 2:
        yield _Guess(expected.swapaxes(-1, -2).conj(), "layout", "adjoint", {})
    for axis, length in enumerate(trial.shape):
        if length > 1:
            yield _Guess(np.flip(expected, axis), "layout", "flipped", {"axis": axis})
    yield from _shifts(trial, trial.shape)
    if expected.ndim > 1:
        yield from _shifts(trial, (expected.size,))


def _shifts(trial: _Trial, shape: tuple[int, ...]) -> Iterator[_Guess]:
    """Shifts by one, and by however far the extreme values have moved."""
    actual, expected = trial.actual.reshape(shape), trial.expected.reshape(shape)
    moves = [
        np.subtract(
            np.unravel_index(find(actual.real), shape), np.unravel_index(find(expected.real), shape)
        )
        for find in (np.argmax, np.argmin)
    ]
    index = np.unravel_index(trial.sample, shape)
    for axis, length in enumerate(shape):
        steps = {1, -1, *(int(move[axis]) for move in moves)}
        for step in sorted({(each + length // 2) % length - length // 2 for each in steps} - {0}):
            source = (*index[:axis], (index[axis] - step) % length, *index[axis + 1 :])
            if not trial.is_promising(expected[source]):
                continue
            shifted = np.roll(expected, step, axis)
            if abs(step) <= REMAINING * length:
                # What is shifted in from beyond the edge can be anything.
                edge = (*[slice(None)] * axis, slice(step) if step > 0 else slice(step, None))
                shifted[edge] = actual[edge]
            facts = {"axis": axis if shape == trial.shape else None, "step": step}
            yield _Guess(shifted, "layout", "shifted", facts)


def _constants(trial: _Trial) -> Iterator[_Guess]:
    """The best factor and the best offset, if the expected values can still be made out."""
    expected = trial.expected
    factor = 1 + _fit(trial, expected, trial.error)
    if trial.distinct < _MIN_VALUES:
        factor = _nearest_ratio(factor)  # few values fit any free constant
    scaled = factor * expected
    if trial.measure(trial.actual - scaled) < REMAINING * trial.measure(scaled):
        yield _Guess(scaled, "scale", "scaled", {"factor": factor})
    if trial.distinct >= _MIN_VALUES:
        ones = np.ones(expected.size)
        offset = _fit(trial, ones, trial.error)
        variation = trial.measure(expected - _fit(trial, ones, expected))
        if trial.measure(trial.error - offset) < REMAINING * variation:
            yield _Guess(expected + offset, "offset", "offset_by", {"offset": offset})


def _fit(trial: _Trial, basis: Array, target: Array) -> complex:
    """The multiple of `basis` that is nearest to `target`, by weighted least squares."""
    length = trial.measure(basis)
    if not 0 < length < np.inf:
        return 0.0
    direction = basis * trial.weight / length
    multiple: complex = np.vdot(direction, target * trial.weight).item() / length
    return multiple if abs(multiple.imag) > _NEARLY_REAL * abs(multiple) else multiple.real


def _nearest_ratio(factor: complex) -> float:
    """The nearest whole number, or reciprocal of one."""
    size = abs(factor)
    if not 1 / _MAX_RATIO < size < _MAX_RATIO:
        return 1.0
    return float(round(size)) if size >= 1 else 1 / round(1 / size)


def _reordered(trial: _Trial) -> Finding | None:
    """The right values in the wrong places.

    Sorting brings any two large samples close together, so the sorted values must agree
    far better than they do by chance: than two disjoint halves, and than the opposite error.
    """
    actual, expected = trial.actual[trial.wrong].real, trial.expected[trial.wrong].real
    if trial.distinct < _MIN_VALUES or actual.size < _MIN_VALUES:
        return None

    def gap(first: Array, second: Array) -> float:
        return float(np.abs(np.sort(first) - np.sort(second)).mean())

    left, error = gap(actual, expected), float(np.abs(actual - expected).mean())
    if not left < REMAINING * error or left > trial.allowed[trial.wrong].mean():
        return None
    half = actual.size // 2
    halves = gap(expected[: 2 * half : 2], expected[1 : 2 * half : 2])
    # Whole samples agree sqrt(2) times better than halves, and luck can give 10 times more.
    if left >= min(halves / 14, REMAINING * gap(2 * expected - actual, expected)):
        return None
    facts = {"amount": int(actual.size), "remaining": left / error}
    return Finding("bug", "layout", "reordered", facts, firm=left == 0)
