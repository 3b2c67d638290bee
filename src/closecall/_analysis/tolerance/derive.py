"""The tolerance for two results, from the tightest contract that fits them both."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._core.formats import coarsest, round_up
from ..._program.execute import widen
from ..._program.settings import replaying
from ..._verdict import Tolerance
from ..error_model.noise import finite
from ..measure.measurement import Examination, Tally
from ..measure.profile import Profile
from .distribution import Forecast
from .probability import Odds
from .redraw import Draw, other_draws

# Another thread count or library version changes the order of a sum. Halving the number of
# partial sums raises the noise by about sqrt(2), so this allows for a quarter as many.
_OTHER_ORDER = 2.0
# The true noise is above the estimate by this many of its standard errors once in 1,000.
_CONFIDENCE = 3.1
# What was seen on one seed is passed with this much room, whatever the model says.
_HEADROOM = 2.0
_BLOCK = 2**18  # elements that stay in the processor's cache


@dataclass(frozen=True)
class Side:
    """The noise that one side's program allows, and how much of that it was seen to have."""

    examination: Examination
    tallies: list[Tally] | None = None  # None if there is no output in hand

    def share(self, index: int, is_cautious: bool) -> float:
        """The contract describes the noisiest correct kernel, and most kernels are quieter."""
        if self.tallies is None:
            return 1.0
        tally = self.tallies[index]
        if not is_cautious:
            return tally.rms_z
        # The low quantile of chi-squared over its degrees of freedom (Wilson and Hilferty).
        spread = 2 / (9 * max(tally.freedom, 1))
        low = max(1 - spread - _CONFIDENCE * math.sqrt(spread), 0) ** 3
        highest = tally.rms_z / math.sqrt(low) if low else math.inf
        return max(tally.rms_z, min(1.0, _OTHER_ORDER * highest))


@dataclass(frozen=True)
class Outlook:
    """What to expect of two results on other seeds."""

    sides: tuple[Side, Side]
    seen: Sequence[tuple[Tensor, Tensor]] = ()  # each output, as actual and as expected

    @cached_property
    def tolerance(self) -> Tolerance:
        forecasts = self._forecasts(is_cautious=True)
        bounds = [forecast.bounds() for forecast in forecasts.values()]
        rtol = round_up(max((rtol for rtol, _ in bounds), default=0.0))
        atol = max((atol for _, atol in bounds), default=0.0)
        pairs = (self.seen[index] for index in forecasts if self.seen)
        atol = round_up(max([atol, *(_HEADROOM * _beyond(rtol, *pair) for pair in pairs)]))
        sizes = [forecast.typical for forecast in forecasts.values() if forecast.typical]
        return Tolerance(rtol=rtol, atol=atol, detects=rtol + atol / min(sizes) if sizes else None)

    def chance_of_failing(self, rtol: float, atol: float) -> float:
        passes = 1.0
        for index, forecast in self._forecasts(is_cautious=False).items():
            actual, expected = self.seen[index]
            odds = Odds(forecast, rtol, atol, both_round=actual.dtype == expected.dtype)
            freedom = min(side.examination.tallies[index].freedom for side in self.sides)
            passes *= 1 - odds.given(*_use_of(rtol, atol, actual, expected), freedom)
        return 1 - passes

    @cached_property
    def _draws(self) -> list[Draw]:
        """The profiles of the two sides, or of the one program that serves for both."""
        first, second = (side.examination for side in self.sides)
        examinations = [first] if first is second else [first, second]
        profiles = [[sampler.profile() for sampler in each.samplers] for each in examinations]
        programs = [(each.program, each.terms) for each in examinations]
        rounded = zip(first.tallies, first.terms.formats, strict=True)
        freedom = min((tally.freedom for tally, format in rounded if format), default=math.inf)
        return [profiles, *other_draws(programs, profiles, freedom)]

    def _forecasts(self, is_cautious: bool) -> dict[int, Forecast]:
        first, second = (side.examination for side in self.sides)
        found = {}
        for index, value in enumerate(first.program.outputs):
            if (format := first.terms.formats[index]) is None or not value.size:
                continue
            shares = [side.share(index, is_cautious) for side in self.sides]
            pairs = ((draw[0][index], draw[-1][index]) for draw in self._draws)
            draws = [
                Profile(a.size, (a.sigma * shares[0]).hypot(b.sigma * shares[1])) for a, b in pairs
            ]
            format = coarsest(format, second.terms.formats[index])
            found[index] = Forecast.of(draws, value.size, format)
        return found


def tightened(passed: Examination, alone: bool = False) -> Examination:
    """Under "strict" if the results fit that too: room for 16-bit steps would be slack.

    `alone` says that the other result has a program of its own, and need not fit this one.
    """
    if not passed.has_room_for_narrow_steps:
        return passed
    tallies = passed.strict.tallies + ([] if alone else passed.strict.own_tallies)
    return passed.strict if all(tally.excess <= 1 for tally in tallies) else passed


def against_the_reference(passed: Examination) -> Tolerance:
    """For the output under test and the reference's own."""
    assert passed.own is not None
    with replaying():
        # A second look at a large program would double the time of a pass.
        fit = passed if passed.terms.is_large else tightened(passed)
        sides = Side(fit, fit.tallies), Side(fit, fit.own_tallies)
        return Outlook(sides, list(zip(passed.actual, passed.own, strict=True))).tolerance


def _differences(actual: Tensor, expected: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The sizes of the differences and of the expected values, a block at a time."""
    is_narrow = all(each.is_floating_point() and each.itemsize < 8 for each in (actual, expected))
    for pair in zip(actual.flatten().split(_BLOCK), expected.flatten().split(_BLOCK), strict=True):
        first, second = (each.float() if is_narrow else widen(each) * 1.0 for each in pair)
        yield (first - second).abs(), second.abs()


def _use_of(rtol: float, atol: float, actual: Tensor, expected: Tensor) -> tuple[float, int]:
    """The largest share of its allowance that an element takes, and how many take more than all."""
    worst, over = 0.0, 0
    for difference, size in _differences(actual, expected):
        use = (finite(difference).double() / (size.double() * rtol + atol)).nan_to_num(0.0)
        worst, over = max(worst, float(use.max())), over + int((use > 1).sum())
    return worst, over


def _beyond(rtol: float, actual: Tensor, expected: Tensor) -> float:
    """The least atol with which the two pass."""
    worst = 0.0
    for difference, size in _differences(actual, expected):
        worst = max(worst, float(finite(difference.sub_(size, alpha=rtol)).max()))
    return worst
