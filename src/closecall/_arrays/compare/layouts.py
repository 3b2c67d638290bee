"""Outputs that hold the right values in the wrong places."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, permutations
from typing import Any

import numpy as np

from ..._core.finding import Finding
from ..convert import Array
from .fitting import MIN_VALUES, REMAINING, Fitting, Guess
from .scene import sorted_gap

Shape = tuple[int, ...]
# From row-major positions in the output, to where the expected result has their values.
Source = Callable[[Array], Array]

# Every order of five axes.
_MAX_PERMUTATIONS = 120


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
