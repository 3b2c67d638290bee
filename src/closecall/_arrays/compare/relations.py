"""Outputs that are the right answer after one simple change: a sign, a layout or a constant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, permutations
from typing import Any

import numpy as np

from ..._core.finding import Finding
from ..._core.thresholds import MAX_RESIDUAL, explains
from ..convert import Array
from ..numerics import finite, norm, widen
from .difference import Difference, wasserstein

Shape = tuple[int, ...]
# From row-major positions in the output, to where the expected result has their values.
IndexMap = Callable[[Array], Array]

# Derived: one free constant leaves under 0.3 of n random errors as often as Student's t with n - 1
# degrees of freedom passes 3.18 sqrt(n - 1): 19% for n = 2, 1.2% for n = 4, 0.007% for n = 8.
_MIN_VALUES, _FIRM_VALUES = 4, 8
# Calibrated: weights are 1/sigma, up to this multiple of the mean sigma's, since an exact zero
# must not decide a fit.
_MAX_WEIGHT = 1e3
# Budget: enough elements to rule out a wrong candidate before the whole array is read.
_SCREENED = 256
# Derived: four float64 ulp, 4 * 2^-52, for the few roundings in this module's own arithmetic.
_OWN_ROUNDING = 2.0**-50
# Calibrated: an imaginary part this small adds only a tenth of what may remain, so it is dropped.
_NEARLY_REAL = MAX_RESIDUAL / 10
# Derived: whole numbers above 2^7 are as dense as bfloat16's values, so one of them always fits.
_MAX_RATIO = 128
# Calibrated: the RMS of rounding alone stays under this many sigma, in a few elements too.
_EXACT_SIGMAS = 2.0
# Budget: every order of five axes.
_MAX_PERMUTATIONS = 120
# Calibrated: whole samples agree sqrt(2) times better than halves, and luck gives 10 times more.
_BETTER_THAN_HALVES = 14


def find_relation(difference: Difference) -> Finding | None:
    """A wrong sign, conjugate, layout, scale or offset that explains the error."""
    if not difference.error.any() or not np.isfinite(difference.error).all():
        return None
    with np.errstate(all="ignore"):
        fit = _WeightedFit(difference)
        if not 0 < fit.error_norm < np.inf:
            return None
        for family in (_signs, _layouts, _constants):
            scored = ((fit.residual(candidate), candidate) for candidate in family(fit))
            if explaining := [pair for pair in scored if explains(pair[0])]:
                residual, best = min(explaining, key=lambda pair: pair[0])
                is_exact = fit.is_exact(best)
                if is_exact or fit.distinct_values >= _MIN_VALUES:
                    firm = is_exact and fit.distinct_values >= _FIRM_VALUES
                    facts = best.facts | {"remaining": residual}
                    return Finding("bug", best.cause, best.message_id, facts, firm)
        return _reordered(fit)


@dataclass(frozen=True)
class _Relation:
    values: Array  # what `actual` would hold, for each element of the difference
    cause: str
    message_id: str
    facts: dict[str, Any]


class _WeightedFit:
    """A difference, flattened and with NaN and infinity set aside, to try relations against."""

    def __init__(self, difference: Difference) -> None:
        self.difference = difference
        self.actual = finite(widen(difference.actual)).ravel()
        self.expected = finite(widen(difference.expected)).ravel()
        self.error = self.actual - self.expected
        self.wrong = difference.wrong.ravel()
        sigma = np.broadcast_to(difference.sigma, difference.actual.shape).ravel()
        self.allowed = difference.limit * sigma
        mean = float(sigma[np.isfinite(sigma)].sum()) / sigma.size
        relative = np.nan_to_num(sigma / mean, nan=np.inf) if mean else np.ones(sigma.size)
        self.weight = 1 / np.maximum(relative, 1 / _MAX_WEIGHT)
        self.weight *= np.sqrt(difference.weight)
        self.error_norm = self.norm(self.error)
        moved = np.flatnonzero(self.wrong if self.wrong.any() else np.abs(self.error) > sigma)
        self.screened = moved[:: max(1, len(moved) // _SCREENED)]
        # Of the elements that have moved: these are the evidence for a fit.
        moved_values = self.expected[np.abs(self.error) > sigma]
        self.distinct_values = len(np.unique(moved_values[: _SCREENED**2]))

    @cached_property
    def positions(self) -> Array:
        return self.difference.positions.ravel()

    def norm(self, values: Array) -> float:
        return norm(values * self.weight)

    def passes_screen(self, values: Array) -> bool:
        """Whether values, given only at `screened`, explain at least half of those errors."""
        left = np.abs(self.actual[self.screened] - values)
        is_explained = left < MAX_RESIDUAL * np.abs(self.error[self.screened])
        return bool(is_explained.sum() >= len(left) / 2)

    def residual(self, relation: _Relation) -> float:
        """The share of the error's norm that is left; 1 if too many elements are unexplained."""
        if not self.passes_screen(relation.values[self.screened]):
            return 1.0
        left = np.abs(self.actual - relation.values)
        unexplained = left > np.maximum(MAX_RESIDUAL * np.abs(self.error), self.allowed)
        if self.difference.count(unexplained) > MAX_RESIDUAL * self.difference.count(self.wrong):
            return 1.0
        return self.norm(left) / self.error_norm

    def is_exact(self, relation: _Relation) -> bool:
        """Whether only rounding is left. Sigma moves and scales with the values."""
        gain = max(1.0, norm(relation.values) / (norm(self.expected) or 1.0))
        share = _EXACT_SIGMAS / max(self.difference.limit, _EXACT_SIGMAS)
        allowed = gain * share * norm(self.allowed[np.isfinite(self.allowed)])
        left = np.abs(self.actual - relation.values) - _OWN_ROUNDING * np.abs(self.actual)
        # In most elements too: a few near-ties may hold all of that allowance.
        is_beyond = (left > gain * share * self.allowed)[self.screened]
        return norm(left.clip(0)) <= allowed and is_beyond.sum() <= is_beyond.size / 2

    def least_squares(self, basis: Array, target: Array) -> complex:
        """The multiple of `basis` that is nearest to `target`."""
        length = self.norm(basis)
        if not 0 < length < np.inf:
            return 0.0
        direction = basis * self.weight / length
        multiple: complex = np.vdot(direction, target * self.weight).item() / length
        return multiple if abs(multiple.imag) > _NEARLY_REAL * abs(multiple) else multiple.real

    def gathered(self, source: IndexMap) -> Array | None:
        """The expected values from there, unless a few of them already rule it out."""
        expected_at = self.difference.expected_at
        if self.passes_screen(expected_at(source(self.positions[self.screened]))):
            return expected_at(source(self.positions))
        return None


# Signs and constants


def _signs(fit: _WeightedFit) -> Iterator[_Relation]:
    yield _Relation(-fit.expected, "sign", "wrong_sign", {})
    if fit.expected.dtype.kind == "c":
        yield _Relation(fit.expected.conj(), "conjugate", "conjugated", {})


def _constants(fit: _WeightedFit) -> Iterator[_Relation]:
    """The best factor and the best offset, if the expected values can still be made out."""
    expected = fit.expected
    factor = 1 + fit.least_squares(expected, fit.error)
    if fit.distinct_values < _MIN_VALUES:
        factor = _nearest_ratio(factor)  # few values fit any free constant
    scaled = factor * expected
    if explains(fit.norm(fit.actual - scaled), fit.norm(scaled)):
        yield _Relation(scaled, "scale", "scaled", {"factor": factor})
    if fit.distinct_values >= _MIN_VALUES:
        ones = np.ones(expected.size)
        offset = fit.least_squares(ones, fit.error)
        variation = fit.norm(expected - fit.least_squares(ones, expected))
        if explains(fit.norm(fit.error - offset), variation):
            yield _Relation(expected + offset, "offset", "offset_by", {"offset": offset})


def _nearest_ratio(factor: complex) -> float:
    """The nearest whole number, or reciprocal of one."""
    size = abs(factor)
    if not 1 / _MAX_RATIO < size < _MAX_RATIO:
        return 1.0
    return float(round(size)) if size >= 1 else 1 / round(1 / size)


# The right values in the wrong places


def _layouts(fit: _WeightedFit) -> Iterator[_Relation]:
    if fit.distinct_values < 2:
        return
    shape = fit.difference.shape
    for source, message_id, facts in _permutations_and_flips(shape):
        if (values := fit.gathered(source)) is not None:
            yield _Relation(values, "layout", message_id, facts)
    if fit.expected.dtype.kind == "c" and shape[-2:] == shape[-1:] * 2:
        order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        values = fit.difference.expected_at(_permuted(shape, order, fit.positions))
        yield _Relation(values.conj(), "layout", "adjoint", {})
    yield from _shifts(fit, shape)
    if len(shape) > 1:
        yield from _shifts(fit, (int(np.prod(shape)),))


def _permutations_and_flips(shape: Shape) -> Iterator[tuple[IndexMap, str, dict[str, Any]]]:
    for order in islice(permutations(range(len(shape))), 1, _MAX_PERMUTATIONS):
        moved, facts = tuple(shape[axis] for axis in order), {"order": list(order)}
        yield partial(_permuted, shape, order), "permuted", facts | {"same": moved == shape}
        if moved != shape:
            yield partial(_permuted, moved, np.argsort(order).tolist()), "misread", facts
    for axis, length in enumerate(shape):
        if length > 1:
            yield partial(_along, shape, axis, -1, length - 1), "flipped", {"axis": axis}


def _permuted(shape: Shape, order: Sequence[int], positions: Array) -> Array:
    """The index map of `array.transpose(order)`, for an array of this shape."""
    index = np.unravel_index(positions, [shape[axis] for axis in order])
    return np.asarray(np.ravel_multi_index([index[axis] for axis in np.argsort(order)], shape))


def _along(shape: Shape, axis: int, sign: int, start: int, positions: Array) -> Array:
    """The index map if i along `axis` holds what is due at start + sign * i, wrapped round."""
    index = list(np.unravel_index(positions, shape))
    index[axis] = (start + sign * index[axis]) % shape[axis]
    return np.asarray(np.ravel_multi_index(index, shape))


def _shifts(fit: _WeightedFit, shape: Shape) -> Iterator[_Relation]:
    """Shifts by one, and by however far the extreme values have moved."""
    moves = [
        np.subtract(
            np.unravel_index(fit.positions[find(fit.actual.real)], shape),
            np.unravel_index(fit.positions[find(fit.expected.real)], shape),
        )
        for find in (np.argmax, np.argmin)
    ]
    for axis, length in enumerate(shape):
        steps = {1, -1, *(int(move[axis]) for move in moves)}
        for step in sorted({(each + length // 2) % length - length // 2 for each in steps} - {0}):
            if (shifted := fit.gathered(partial(_along, shape, axis, 1, -step))) is None:
                continue
            if abs(step) <= MAX_RESIDUAL * length:
                # What is shifted in from beyond the edge can be anything, if it is this little.
                origin = np.unravel_index(fit.positions, shape)[axis] - step
                shifted = np.where((origin < 0) | (origin >= length), fit.actual, shifted)
            facts = {"axis": axis if shape == fit.difference.shape else None, "step": step}
            yield _Relation(shifted, "layout", "shifted", facts)


def _reordered(fit: _WeightedFit) -> Finding | None:
    """The right values in no order that has a name.

    Sorting brings any two large samples close together, so the sorted values must agree
    far better than they do by chance: than the opposite error, and than two disjoint halves.
    """
    actual, expected = fit.actual[fit.wrong].real, fit.expected[fit.wrong].real
    if fit.distinct_values < _MIN_VALUES or actual.size < _MIN_VALUES:
        return None
    error = float(np.abs(actual - expected).mean())
    opposite = wasserstein(2 * expected - actual, expected)
    if not explains(wasserstein(actual, expected), min(error, opposite)):
        return None
    left, halves, is_exact = fit.difference.wasserstein_distances(actual, expected)
    if left > fit.allowed[fit.wrong].mean() or left >= halves / _BETTER_THAN_HALVES:
        return None
    facts = {"amount": fit.difference.count(fit.wrong), "remaining": left / error}
    return Finding("bug", "layout", "reordered", facts, firm=is_exact and left == 0)
