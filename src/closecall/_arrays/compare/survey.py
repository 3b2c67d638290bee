"""One pass over two floating-point arrays that differ, for all that a verdict needs of them."""

import math
from collections.abc import Iterator

import numpy as np

from ..._core.finding import Finding
from ..._core.formats import FLOAT32, FORMATS
from ..convert import Array, ulp
from ..sides import Window
from . import values
from .census import Census
from .difference import Difference
from .excerpt import Excerpt
from .location import locate_in
from .relations import relation_in
from .ruler import SIGMA_PER_MEAN, SIGMAS, FloatErrors, FloatRuler
from .scan import CLOSE_ULP
from .scene import BARELY

# An element with an error above this share of itself has lost its leading digit.
_SWAMPED = 0.25
# Of Gaussian results, a share 0.8 * noise / _SWAMPED is swamped by cancellation; twice that is
# allowed, for a sharper peak at zero.
_SWAMPED_PER_NOISE = 2 * 0.8 / _SWAMPED
# A mean sign of one half is three errors one way for each one the other way.
_ONE_SIDED = 0.5


class Survey:
    def __init__(self, ruler: FloatRuler) -> None:
        self.ruler, self.census = ruler, Census(ruler)
        self.largest_ulp = 0.0
        # Whether some error is too large for rounding even if its whole row has cancelled.
        self.is_beyond_rounding = False
        self._swamped = self._excused = self._too_high = self._too_large = 0
        for window, errors in ruler.windows():
            self._add(window, errors)

    def _add(self, window: Window, errors: FloatErrors) -> None:
        self.census.add(window, errors)
        largest, limits = float(errors.in_ulp.max()), self.ruler.limits
        self.largest_ulp = max(self.largest_ulp, largest)
        if largest > limits.beyond and not self.is_beyond_rounding:
            overall = limits.each * ulp(np.array(self.ruler.typical.overall), limits.format)
            beyond = (errors.in_ulp > limits.beyond) & (errors.error > overall)
            self.is_beyond_rounding = bool((beyond & (errors.ratio > 1)).any())
        if not self.census.wrong.amount:
            self._count_doubts(errors)

    def _count_doubts(self, errors: FloatErrors) -> None:
        error, size, limits = errors.error, errors.size, self.ruler.limits
        if (lost := error > _SWAMPED * size).any():
            resolved = CLOSE_ULP * ulp(size[lost], self.ruler.stored)
            self._swamped += _count(error[lost] > resolved)
        excused = error / errors.own > limits.each * limits.format.eps
        if excused.any():
            actual, expected = errors.actual.real, errors.expected.real
            high, low = excused & (actual > expected), excused & (actual < expected)
            self._excused += _count(excused)
            self._too_high += _count(high) - _count(low)
            for sign, side in ((1, expected > 0), (-1, expected < 0)):
                self._too_large += sign * (_count(high & side) - _count(low & side))

    # What makes errors that are within the limits look unlike rounding

    def hides_small_elements(self) -> bool:
        """Whether more elements have lost their leading digit than cancellation accounts for."""
        return self._swamped > 1 + _SWAMPED_PER_NOISE * self.ruler.noise * self.ruler.sides.size

    def is_one_sided(self) -> bool:
        """Whether the errors that only cancellation excuses share a sign, as noise does not."""
        chance = SIGMAS * math.sqrt(self._excused)
        # An offset gives them one sign, and a wrong factor or a clamp gives them the result's.
        lean = max(abs(self._too_high), abs(self._too_large))
        return lean > max(chance, _ONE_SIDED * self._excused)

    def has_outlier(self) -> bool:
        """Whether an error within the limit is still no tail of the others.

        Only in narrow formats, where the limit is wide enough to hold a lost term of a sum.
        """
        if self.ruler.limits.format.fraction_bits >= FLOAT32.fraction_bits:
            return False
        return self.largest_ulp > CLOSE_ULP + SIGMAS * SIGMA_PER_MEAN * self.ruler.mean_ulp

    # Patterns. What the scene suggests of every element is checked against every element.

    def pattern(self) -> Finding | None:
        scene = self.census.scene
        found = self._gross() or self._flushed() or relation_in(scene)
        if not found and not self.census.wrong.amount and self.ruler.typical.has_subnormals:
            found = values.flushed_in(self._zeros(), self.ruler.sides.shape, self.ruler.stored)
        grid = None if found else self._narrow_grid()
        return found or grid or locate_in(scene)

    def place_above_background(self) -> Finding | None:
        ruler = self.ruler.against_background()
        limit = ruler.background_ulp or 0.0
        # The tail of an error that is everywhere stays under this, and is not worth a pass.
        is_diffuse = self.census.is_sampled and ruler.mean_ulp > ruler.limits.mean
        if self.largest_ulp <= (BARELY if is_diffuse else 1) * limit:
            return None
        return locate_in(Census.of(ruler).scene)

    def _gross(self) -> Finding | None:
        census = self.census
        return values.gross(Excerpt.of(census) if census.is_sampled else census.scene.difference)

    def _flushed(self) -> Finding | None:
        if not values.flushed(self.census.scene.difference):
            return None
        pieces = ((window, errors.difference()) for window, errors in self.ruler.windows())
        return values.flushed_in(pieces, self.ruler.sides.shape, self.ruler.stored)

    def _zeros(self) -> Iterator[tuple[Window, Difference]]:
        """A flushed subnormal is far below the noise of cancellation, so zeros get 2 ulp."""
        own = CLOSE_ULP * self.ruler.stored.tiny * self.ruler.stored.eps
        for window, errors in self.ruler.windows():
            yield window, errors.difference_within(np.where(errors.actual == 0, own, np.inf))

    def _narrow_grid(self) -> Finding | None:
        found = values.narrow_grid(self.census.scene.difference)
        if not found or found.cause == self.ruler.limits.format.name:
            return None
        sides, grid = self.ruler.sides, FORMATS[found.facts["grid"]]
        for window in sides.windows():
            actual, expected = sides.read(window)
            due = np.isfinite(expected)
            if not values.is_on(grid, actual if due.all() else actual[due]):
                return None
        return found


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))
