"""From a failing input to the fewest changes and the smallest sizes that still fail."""

from collections.abc import Iterator
from dataclasses import replace

from .budget import Trials
from .evidence import STARK
from .inputs.axes import Axis
from .inputs.recipe import REDRAWN, Recipe
from .trial import Trial

# Calibrated: a counterexample keeps a margin, so that any other test of it fails too.
_MARGIN = 4 * STARK


class Shrinker:
    """`best` is always a failing trial, wherever the budget runs out."""

    def __init__(self, trials: Trials, axes: list[Axis], failure: Trial) -> None:
        self._trials, self._example, self._axes, self.best = trials, trials.example, axes, failure
        self._least = min(failure.starkness / 2, _MARGIN)
        self._least = max(self._least, min(failure.starkness, 1.25 * STARK))

    def _takes(self, recipe: Recipe) -> bool:
        if recipe == self.best.recipe:
            return False
        trial = self._trials.run(recipe)
        is_same = (trial.side_effect is None) == (self.best.side_effect is None)
        if trial.fails and is_same and trial.starkness >= self._least:
            self.best = trial
        return self.best is trial

    def drop_changes(self, base: Recipe) -> None:
        """What is left is what triggers the failure."""
        for part in ("layouts", "values"):
            self._drop(part, list(getattr(self.best.recipe, part)))
        for name, mode in list(self.best.recipe.values.items()):
            if mode != REDRAWN:
                self._takes(self.best.recipe.with_values({name: REDRAWN}))
        # The longest go last, when the others are back at sizes that they can afford.
        for axis in sorted(self._axes, key=lambda each: each.size_in(self.best.recipe)):
            self._takes(axis.resized(self._example, self.best.recipe, axis.size_in(base)))
        self._takes(replace(self.best.recipe, is_dirty=False))

    def _drop(self, part: str, names: list[str]) -> None:
        if not self._takes(self.best.recipe.without(part, *names)) and len(names) > 1:
            self._drop(part, names[len(names) // 2 :])
            self._drop(part, names[: len(names) // 2])

    def smaller(self, axes: list[Axis], floor: int, is_trigger: bool) -> Trial:
        """With each of these as short as can be. `best` stays as it is."""
        start = self.best
        try:
            for axis in sorted(axes, key=lambda each: -each.size_in(start.recipe)):
                for size in _smaller(axis, axis.size_in(start.recipe), floor, is_trigger):
                    if self._takes(axis.resized(self._example, self.best.recipe, size)):
                        break
            return self.best
        finally:
            self.best = start


def _smaller(axis: Axis, size: int, floor: int, is_trigger: bool) -> Iterator[int]:
    """From the smallest. Others are whole tiles, so that no second trigger creeps in."""
    powers = [2**n for n in range(floor.bit_length() - 1, size.bit_length())]
    ragged = [each + extra for each in powers for extra in (1, each // 2) if is_trigger]
    yield from (each for each in sorted(set(map(axis.rounded, powers + ragged))) if each < size)
