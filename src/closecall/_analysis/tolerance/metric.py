"""A test's own measure of agreement, such as a cosine: what it should demand, and what it misses.

Nothing here knows a metric by name. Each is run, as the test wrote it, on results that are made
wrong in known ways.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._arrays.convert import Array
from ..._arrays.numerics import finite, rms
from ..._core.finding import Tolerance
from ..._core.formats import FLOAT32, Format, coarsest, round_up

_OPERATORS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
# Calibrated: a fault of this many times the values is gross under any tolerance in use, and its
# squares still keep a float32 sum exact to the next figure, as a share of a gross fault's effect.
_GROSS, _UNSEEN = 64.0, 1e-3
# Calibrated: this much above the values, an absolute tolerance counts for nothing.
_FAR_ABOVE = 2.0**14
# Calibrated: a metric's own sums lose a few eps, even on two equal arrays.
_OWN_ROUNDINGS = 8
# Derived: a tolerance lies six sigma out, so errors of a third of it have twice the RMS it allows.
_SIGMA_SHARE = 1 / 3
# Calibrated: with no tolerance to go by, other seeds get this many times the difference in hand.
_SEEN_MARGIN = 3.0
# Calibrated: a limit that the difference in hand nearly meets is passed by one seed in twenty.
_NEXT_SEED = 1.1
# Calibrated: no reviewer accepts a limit that passes this much noise.
_MAX_NOISE = 0.1
# Calibrated: a figure that one value near zero moves this many times as far has no useful bound.
_HEAVY_TAIL = 10.0
# Derived: halving a range of 40 binades this often leaves 5%, and a size is given to two digits.
_SMALLEST, _HALVINGS = 2.0**-34, 9
# Budget: each run of a metric passes over both arrays a few times, and a survey makes about fifty.
_DRAWS, _MAX_SURVEYED = 4, 2**23


@dataclass(frozen=True)
class Threshold:
    """The test passes if `figure symbol limit` is as `wanted`."""

    symbol: str
    limit: float
    wanted: bool = True  # kept apart from the symbol, since NaN is neither above nor below
    is_flag: bool = False  # the test shows no figure: 1 stands for true

    @classmethod
    def flag(cls, wanted: bool) -> "Threshold":
        return cls("==", float(wanted), is_flag=True)

    @property
    def demand(self) -> str:
        return self.symbol if self.wanted else _NEGATED[self.symbol]

    def passes(self, figure: float | None) -> bool:
        return figure is not None and _OPERATORS[self.symbol](figure, self.limit) == self.wanted

    def badness(self, figure: float | None) -> float:
        if figure is None or math.isnan(figure):
            return math.inf
        if self.demand == "==" and math.isfinite(self.limit):
            return abs(figure - self.limit)
        return figure if self.is_upper else -figure

    @property
    def is_upper(self) -> bool:
        return "<" in self.demand or (self.demand == "==" and self.limit <= 0)

    @property
    def ideal(self) -> float:
        return self.limit if self.demand == "==" else -math.inf if self.is_upper else math.inf

    def worst_of(self, figures: Array) -> float:
        """A test may bound one for each row."""
        figures = (figures != 0) * 1.0 if self.is_flag else figures
        return float(figures.max() if self.is_upper else figures.min())

    def is_within_reach(self, best: float | None, format: Format) -> bool:
        """Whether equal arrays pass, or miss only by the metric's own rounding."""
        room = _OWN_ROUNDINGS * coarsest(FLOAT32, format).eps * max(1, abs(self.limit))
        is_near = best is not None and not self.is_flag and abs(best - self.limit) <= room
        return self.passes(best) or is_near


@dataclass(frozen=True)
class Metric:
    text: str
    threshold: Threshold
    figure: float
    # Of two arrays, which are first cast to the test's dtypes, or if asked to float32 at least.
    figure_of: Callable[[Array, Array, bool], float | None]
    arrays: tuple[Array, Array]  # actual and expected, in float64
    format: Format
    is_alone: bool = True  # False if other pairs of arrays go into the figure too
    checks_nan: bool = False  # whether the code around it looks for NaN

    def swapped(self) -> "Metric":
        return replace(
            self,
            figure_of=lambda actual, expected, is_wide: self.figure_of(expected, actual, is_wide),
            arrays=self.arrays[::-1],
        )

    def measures_agreement(self) -> bool:
        """Whether the figure is at its best for equal arrays, and worse for far ones either way."""
        base, away = self._expected, _GROSS * self._scale * np.abs(self._noise())
        best = self._badness(base)
        if self.threshold.demand == "!=" or best == math.inf:
            return False
        if not (gross := min(self._badness(base + away), self._badness(base - away))) > best:
            return False
        slack = _UNSEEN * min(gross - best, max(1.0, abs(best))) if math.isfinite(best) else 0.0
        scaled = [self.figure_of(base * gain, base, True) for gain in (0.5, 2.0)]
        if None in scaled or min(map(self.threshold.badness, scaled)) < best - slack:
            return False
        # `difference > tolerance` is no comparison of those two, however loose the tolerance.
        large = self.figure_of(base * _FAR_ABOVE, base * _FAR_ABOVE, True)
        is_lost = large is None or math.isnan(large)
        return is_lost or self.threshold.badness(large) <= best + slack

    def passes_noise(self, share: float) -> bool:
        noisy = self._expected + share * self._scale * self._noise()
        return self.threshold.passes(self.figure_of(noisy, self._expected, True))

    def facts(self, is_rounding: bool, tolerance: Tolerance | None) -> dict[str, Any]:
        threshold = self.threshold
        facts: dict[str, Any] = {"text": self.text, "is_rounding": is_rounding}
        if not threshold.is_flag:
            facts |= {"figure": self.figure, "demand": threshold.demand, "limit": threshold.limit}
        if not self.is_alone or self._expected.size > _MAX_SURVEYED or not self._expected.any():
            return facts
        facts |= {"blind_to": self._blind_spots, "passes": self._passed_by(threshold)}
        if is_rounding and not threshold.is_flag:
            facts |= self._suggestion(tolerance)
        return facts

    @cached_property
    def _expected(self) -> Array:
        expected = finite(self.arrays[1])
        return (
            expected if expected.any() else expected + finite(self.arrays[0]) + self._noise() ** 2
        )

    @cached_property
    def _scale(self) -> float:
        return rms(self._expected)

    def _noise(self, seed: int = 0) -> Array:
        return np.asarray(np.random.default_rng(seed).standard_normal(self.arrays[1].shape))

    def _badness(self, actual: Array) -> float:
        return self.threshold.badness(self.figure_of(actual, self._expected, True))

    @cached_property
    def _blind_spots(self) -> list[str]:
        """The faults that leave the figure as it is for equal arrays, so that no limit helps."""
        base, scale = self._expected, self._scale
        best, noise = self._badness(base), self._noise()
        if math.isfinite(best):
            effect = self._badness(base + _GROSS * scale * noise) - best
            unseen = best + _UNSEEN * min(effect, 1.0, self._badness(base + scale * noise) - best)
        else:  # in decibels
            unseen = self._badness(base + _UNSEEN * scale * noise)
        faults = {"gain": base * _GROSS, "offset": base + _GROSS * scale, "sign": -base}
        if (shuffled := np.roll(base, 1)).size > 1 and rms(shuffled - base) > scale / 2:
            faults["order"] = shuffled
        if (
            not unseen > best
        ):  # a count, or a flag: a loose limit inside it may be all that is blind
            faults = {name: faults[name] for name in ("gain", "offset")}
        return [name for name, wrong in faults.items() if self._badness(wrong) <= unseen]

    def _passed_by(self, threshold: Threshold) -> dict[str, Any]:
        """The largest faults that the threshold lets through, as shares."""
        base, scale, noise = self._expected, self._scale, self._noise()

        def passes(actual: Array) -> bool:
            return threshold.passes(self.figure_of(actual, base, True))

        if not passes(base):
            return {}
        is_blind = "gain" in self._blind_spots
        order = np.random.default_rng(0).permutation(base.size).reshape(base.shape)
        wild = base + _GROSS * np.abs(base).max() * np.sign(noise)
        found: dict[str, Any] = {
            "noise": _largest(lambda size: passes(base + size * scale * noise)),
            "gain": math.inf if is_blind else _largest(lambda size: passes(base * (1 + size))),
            "zeros": passes(base * 0),
        }
        if base.size > 1 and passes(np.where(order == 0, wild, base)):
            share = _largest(lambda size: passes(np.where(order < size * base.size, wild, base)))
            found["elements"] = min(share, 1.0)
        if not self.checks_nan and passes(np.where(order == 0, np.nan, base)):
            found["nan"] = True
        return found

    def _suggestion(self, tolerance: Tolerance | None) -> dict[str, Any]:
        """A limit that two correct results keep on other seeds, and what that still lets by."""
        base, badness = self._expected, self.threshold.badness
        seen = finite(self.arrays[0] - self.arrays[1])
        if tolerance is None and not seen.any():
            return {}
        errors = [sign * seen * (2 if tolerance else _SEEN_MARGIN) for sign in (1, -1)]
        errors += _within(tolerance, base, map(self._noise, range(_DRAWS))) if tolerance else ()
        figures = [self.figure_of(base + each, base, False) for each in errors]
        best, worst = self.figure_of(base, base, True), max([self.figure, *figures], key=badness)
        if best is None or worst is None or not math.isfinite(worst):
            return {}
        if self._has_heavy_tail(errors[-1], best, worst):
            return {"no_limit": "heavy_tail"}
        # Two equal arrays show the least that the metric's own rounding does.
        own = self.figure_of(base, base, False)
        facts: dict[str, Any] = {} if self.threshold.passes(own) else {"equal_arrays": own}
        larger = self.figure_of(base + seen * _NEXT_SEED, base, True)
        facts["is_flaky"] = self.threshold.passes(best) and not self.threshold.passes(larger)
        limit = self._rounded_outwards(best, worst, [own, *figures])
        if limit == self.threshold.limit:
            return facts
        threshold = Threshold("<=" if self.threshold.is_upper else ">=", limit)
        passed = self._passed_by(threshold)
        # A count of mismatches is not the number to loosen: the tolerance inside it is.
        if passed.get("noise", 0) > _MAX_NOISE or passed.get("zeros") or "elements" in passed:
            return facts
        return facts | {"bound": {"demand": threshold.symbol, "limit": limit, "passes": passed}}

    @cached_property
    def _is_count(self) -> bool:
        """As of mismatches: how far off a few elements are then makes no difference."""
        base, is_some = self._expected, self._noise() > 1
        near, far = (self._badness(base + is_some * self._scale * _GROSS * n) for n in (1, 2))
        return near == far

    def _has_heavy_tail(self, error: Array, best: float, worst: float) -> bool:
        """A metric that divides by each expected value, where those may come near zero."""
        base = self._expected
        if base.dtype.kind == "c" or not base.min() < 0 < base.max() or not math.isfinite(best):
            return False
        is_least = np.abs(base) == np.abs(base[base != 0]).min()
        near = np.where(is_least, base * _UNSEEN, base)
        figure = self.figure_of(near + np.where(is_least, rms(error), error), near, True)
        return figure is not None and abs(figure - best) > _HEAVY_TAIL * abs(worst - best) > 0

    def _rounded_outwards(self, best: float, worst: float, figures: list[float | None]) -> float:
        """The first of `figures` is for equal arrays."""
        sign = 1 if self.threshold.is_upper else -1
        if not math.isfinite(best):
            return float(sign * math.ceil(sign * worst))
        # `1 - cosine` is best near 0, and has the rounding of a number near 1.
        is_stepped = all(x is None or x / FLOAT32.eps * 2 % 1 == 0 for x in figures)
        is_float32 = all(x is None or float(np.float32(x)) == x for x in figures)
        is_near_one = is_stepped and abs(worst) < _UNSEEN
        size = max(abs(best), is_near_one) * is_float32 * (not self._is_count)
        anchor = float(round(best)) if abs(best - round(best)) < _UNSEEN else best
        own = 2 * abs((figures[0] or best) - best) + _OWN_ROUNDINGS * FLOAT32.eps * size
        gap = round_up(abs(worst - anchor) + own)
        return float(f"{anchor + sign * gap:.15g}")


def _within(tolerance: Tolerance, expected: Array, noises: Iterator[Array]) -> Iterator[Array]:
    """Errors that fill a tolerance, with the element that is allowed most at its very limit."""
    allowed = tolerance.atol + tolerance.rtol * np.abs(expected)
    is_top = np.arange(allowed.size).reshape(allowed.shape) == allowed.argmax()
    for noise in noises:
        yield allowed * np.where(is_top, np.sign(noise), np.clip(_SIGMA_SHARE * noise, -1, 1))


def _largest(passes: Callable[[float], bool]) -> float:
    """The size of the largest fault that passes; infinite if a gross one does."""
    if passes(_GROSS):
        return math.inf
    low, high = _SMALLEST, _GROSS
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low if low > _SMALLEST else 0.0
