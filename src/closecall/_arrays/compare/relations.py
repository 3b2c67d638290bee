"""How well a guess at the output accounts for a difference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, permutations
from typing import Any

import numpy as np

from ..._core.finding import Finding
from ..convert import Array
from ..numerics import finite, norm, widen
from .difference import Difference
from .sampling import scene_of
from .scene import Scene, sorted_gap

# A relation is accepted when less than this share of the error remains, by norm and by count.
REMAINING = 0.3
# Random errors in n values fit one free constant that well by a chance of 19% for n = 2,
# 1.2% for n = 4 and 0.006% for n = 8.
MIN_VALUES, FIRM_VALUES = 4, 8
# Weights are 1/sigma, up to this multiple of the typical one: an exact zero must not decide a fit.
_MAX_WEIGHT = 1e3
# Enough elements to rule out a wrong guess before the whole array is read.
_SAMPLE = 256
# An imaginary part that small adds only a tenth of what may remain, so it is dropped.
_NEARLY_REAL = REMAINING / 10
# Whole ratios above this are denser than bfloat16's values, so one of them always fits.
_MAX_RATIO = 128
Shape = tuple[int, ...]
# From row-major positions in the output, to where the expected result has their values.
Source = Callable[[Array], Array]

# Every order of five axes.
_MAX_PERMUTATIONS = 120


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


def find_relation(difference: Difference) -> Finding | None:
    """A wrong sign, conjugate, layout, scale or offset that accounts for the error."""
    return relation_in(scene_of(difference))


def relation_in(scene: Scene) -> Finding | None:
    difference = scene.difference
    if not difference.error.any() or not np.isfinite(difference.error).all():
        return None
    with np.errstate(all="ignore"):
        trial = Fitting(scene)
        if not 0 < trial.size < np.inf:
            return None
        for family in (_signs, layouts, _constants):
            scored = ((trial.remaining(guess), guess) for guess in family(trial))
            fitting = [pair for pair in scored if pair[0] < REMAINING]
            if fitting:
                remaining, guess = min(fitting, key=lambda pair: pair[0])
                exact = trial.is_exact(guess)
                if exact or trial.distinct >= MIN_VALUES:
                    firm = exact and trial.distinct >= FIRM_VALUES
                    facts = guess.facts | {"remaining": remaining}
                    return Finding("bug", guess.cause, guess.message_id, facts, firm)
        return reordered(trial)


def _signs(trial: Fitting) -> Iterator[Guess]:
    yield Guess(-trial.expected, "sign", "wrong_sign", {})
    if trial.expected.dtype.kind == "c":
        yield Guess(trial.expected.conj(), "conjugate", "conjugated", {})


def _constants(trial: Fitting) -> Iterator[Guess]:
    """The best factor and the best offset, if the expected values can still be made out."""
    expected = trial.expected
    factor = 1 + _fit(trial, expected, trial.error)
    if trial.distinct < MIN_VALUES:
        factor = _nearest_ratio(factor)  # few values fit any free constant
    scaled = factor * expected
    if trial.measure(trial.actual - scaled) < REMAINING * trial.measure(scaled):
        yield Guess(scaled, "scale", "scaled", {"factor": factor})
    if trial.distinct >= MIN_VALUES:
        ones = np.ones(expected.size)
        offset = _fit(trial, ones, trial.error)
        variation = trial.measure(expected - _fit(trial, ones, expected))
        if trial.measure(trial.error - offset) < REMAINING * variation:
            yield Guess(expected + offset, "offset", "offset_by", {"offset": offset})


def _fit(trial: Fitting, basis: Array, target: Array) -> complex:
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


def layouts(trial: Fitting) -> Iterator[Guess]:
    if trial.distinct < 2:
        return
    shape, scene = trial.scene.shape, trial.scene
    for source, message_id, facts in _rearrangements(shape):
        if (values := _moved(trial, source)) is not None:
            yield Guess(values, "layout", message_id, facts)
    if trial.expected.dtype.kind == "c" and shape[-2:] == shape[-1:] * 2:
        order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        values = scene.expected_at(_permuted(shape, order, scene.positions.ravel()))
        yield Guess(values.conj(), "layout", "adjoint", {})
    yield from _shifts(trial, shape)
    if len(shape) > 1:
        yield from _shifts(trial, (int(np.prod(shape)),))


def _moved(trial: Fitting, source: Source) -> Array | None:
    """The expected values from there, unless a few of them already rule it out."""
    scene, positions = trial.scene, trial.scene.positions.ravel()
    if trial.is_promising(scene.expected_at(source(positions[trial.sample]))):
        return scene.expected_at(source(positions))
    return None


def _rearrangements(shape: Shape) -> Iterator[tuple[Source, str, dict[str, Any]]]:
    for order in islice(permutations(range(len(shape))), 1, _MAX_PERMUTATIONS):
        moved, facts = tuple(shape[axis] for axis in order), {"order": list(order)}
        yield partial(_permuted, shape, order), "permuted", facts | {"same": moved == shape}
        if moved != shape:
            yield partial(_permuted, moved, np.argsort(order).tolist()), "misread", facts
    for axis, length in enumerate(shape):
        if length > 1:
            yield partial(_along, shape, axis, -1, length - 1), "flipped", {"axis": axis}


def _permuted(shape: Shape, order: Sequence[int], positions: Array) -> Array:
    """The source of `array.transpose(order)`, for an array of this shape."""
    index = np.unravel_index(positions, [shape[axis] for axis in order])
    return np.asarray(np.ravel_multi_index([index[axis] for axis in np.argsort(order)], shape))


def _along(shape: Shape, axis: int, sign: int, start: int, positions: Array) -> Array:
    """The source if index i along `axis` holds what is due at start + sign * i, wrapped round."""
    index = list(np.unravel_index(positions, shape))
    index[axis] = (start + sign * index[axis]) % shape[axis]
    return np.asarray(np.ravel_multi_index(index, shape))


def _shifts(trial: Fitting, shape: Shape) -> Iterator[Guess]:
    """Shifts by one, and by however far the extreme values have moved."""
    positions = trial.scene.positions.ravel()
    moves = [
        np.subtract(
            np.unravel_index(positions[find(trial.actual.real)], shape),
            np.unravel_index(positions[find(trial.expected.real)], shape),
        )
        for find in (np.argmax, np.argmin)
    ]
    for axis, length in enumerate(shape):
        steps = {1, -1, *(int(move[axis]) for move in moves)}
        for step in sorted({(each + length // 2) % length - length // 2 for each in steps} - {0}):
            if (shifted := _moved(trial, partial(_along, shape, axis, 1, -step))) is None:
                continue
            if abs(step) <= REMAINING * length:
                # What is shifted in from beyond the edge can be anything.
                origin = np.unravel_index(positions, shape)[axis] - step
                shifted = np.where((origin < 0) | (origin >= length), trial.actual, shifted)
            facts = {"axis": axis if shape == trial.scene.shape else None, "step": step}
            yield Guess(shifted, "layout", "shifted", facts)


def reordered(trial: Fitting) -> Finding | None:
    """The right values in no order that has a name.

    Sorting brings any two large samples close together, so the sorted values must agree
    far better than they do by chance: than the opposite error, and than two disjoint halves.
    """
    actual, expected = trial.actual[trial.wrong].real, trial.expected[trial.wrong].real
    if trial.distinct < MIN_VALUES or actual.size < MIN_VALUES:
        return None
    error = float(np.abs(actual - expected).mean())
    opposite = sorted_gap(2 * expected - actual, expected)
    if not sorted_gap(actual, expected) < REMAINING * min(error, opposite):
        return None
    left, halves, is_exact = trial.scene.sorted_gaps(actual, expected)
    # Whole samples agree sqrt(2) times better than halves, and luck can give 10 times more.
    if left > trial.allowed[trial.wrong].mean() or left >= halves / 14:
        return None
    facts = {"amount": trial.scene.count(trial.wrong), "remaining": left / error}
    return Finding("bug", "layout", "reordered", facts, firm=is_exact and left == 0)
