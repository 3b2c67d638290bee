"""Outputs that are the right answer after one simple change: a sign, a layout or a factor."""

from collections.abc import Iterator

import numpy as np

from ..._core.finding import Finding
from ..convert import Array
from .difference import Difference
from .excerpt import scene_of
from .fitting import FIRM_VALUES, MIN_VALUES, REMAINING, Fitting, Guess
from .layouts import layouts, reordered
from .scene import Scene

# An imaginary part that small adds only a tenth of what may remain, so it is dropped.
_NEARLY_REAL = REMAINING / 10
# Whole ratios above this are denser than bfloat16's values, so one of them always fits.
_MAX_RATIO = 128


def relation(difference: Difference) -> Finding | None:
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
