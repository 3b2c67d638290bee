"""A difference too large to hold, gathered from pieces that are each seen once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._core.finding import Ranges
from ..convert import Array
from ..sides import Sides, Window, within
from .census import Census
from .difference import Difference
from .ruler import Errors, Ruler
from .scene import Scene

Pieces = Callable[[], Iterator[tuple[Window, Difference]]]


@dataclass(frozen=True)
class Excerpt(Difference):
    """Its arrays hold a choice of the elements. Counts and places are those of them all."""

    census: Census

    @classmethod
    def of(cls, census: Census) -> "Excerpt":
        seen = census.scene.difference
        return cls(seen.actual, seen.expected, seen.sigma, seen.limit, seen.format, census)

    @property
    def wrong_amount(self) -> int:
        return self.census.wrong.amount

    @property
    def wrong_share(self) -> float:
        return self.wrong_amount / self.census.ruler.sides.size

    @property
    def ranges(self) -> Ranges | None:
        return self.census.ranges

    def pick(self, whole: Array) -> Array:
        return whole[self.census.scene.index]


def scene_of(difference: Difference) -> Scene:
    return difference.census.scene if isinstance(difference, Excerpt) else Scene(difference)


class Gatherer:
    """`stand_in` is near enough to the expected array to tell where a value has been moved from."""

    def __init__(self, actual: Array, stand_in: Array) -> None:
        self._sides = Sides(actual, stand_in)
        self._ruler = _Recollection(self._sides)
        self._census = Census(self._ruler)

    @np.errstate(all="ignore")
    def add(self, window: Window, piece: Difference) -> None:
        self._census.add(window, _Measured(piece))
        self._ruler.remember(window, piece, self._census.held())

    @np.errstate(all="ignore")
    def excerpt(self, pieces: Pieces) -> Excerpt:
        """Once every piece has been added. Only a search for reordered values reads them again."""
        return Excerpt.of(self._census.under(self._ruler.reading(pieces)))


class _Measured(Errors):
    def __init__(self, piece: Difference) -> None:
        super().__init__(piece.actual, piece.expected)
        self._piece = piece
        self.error, self.ratio = np.abs(piece.error), piece.z / piece.limit
        with np.errstate(all="ignore"):
            self.is_finite = bool(np.isfinite(piece.actual.sum() + piece.expected.sum()))
        if not self.is_finite:
            self.size = np.nan_to_num(self.size, posinf=0.0)

    def difference(self) -> Difference:
        return self._piece


class _Recollection(Ruler):
    """Knows only the elements that it was told to remember, and its own even sample."""

    def __init__(self, sides: Sides, pieces: Pieces | None = None) -> None:
        super().__init__(sides)
        self._pieces = pieces
        self._parts: list[tuple[Array, Difference]] = []

    def reading(self, pieces: Pieces) -> "_Recollection":
        twin = _Recollection(self.sides, pieces)
        twin._parts = self._parts
        return twin

    def remember(self, window: Window, piece: Difference, held: Array) -> None:
        positions = np.concatenate([held, self.sample])
        inside, local = within(window, self.sides.index(positions))
        self._parts.append((positions[inside], _elements(piece, local)))

    def at(self, positions: Array) -> Errors:
        known = np.concatenate([each for each, _ in self._parts])
        order = np.argsort(known)
        chosen = order[np.searchsorted(known, positions, sorter=order)]
        pieces = [piece for _, piece in self._parts]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(p, name) for p in pieces]) for name in _ARRAYS
        }
        return _Measured(_elements(replace(pieces[0], **joined), chosen))

    def windows(self) -> Iterator[tuple[Window, Errors]]:
        assert self._pieces is not None
        return ((window, _Measured(piece)) for window, piece in self._pieces())


_ARRAYS = ("actual", "expected", "sigma")


def _elements(piece: Difference, index: Array | tuple[Array, ...]) -> Difference:
    return replace(piece, **{name: getattr(piece, name)[index] for name in _ARRAYS})
