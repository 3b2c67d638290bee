"""Which inputs to try, and in what order. The likeliest of each kind come first."""

import math
import random
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count, zip_longest
from typing import TypeVar

from . import calls
from .budget import Trials
from .inputs.axes import Axis, equal_dims, may_be_empty
from .inputs.example import DOUBLED, HALVED
from .inputs.floats import ALL_NAN, HARD, MILD, NAN, NOT_FINITE, OWN_SIGN, SIGNED
from .inputs.layouts import EXPANDED
from .inputs.recipe import REDRAWN, Recipe
from .inputs.uses import handles_nan
from .trial import Trial, work_of

Item = TypeVar("Item")

# Budget: a trial of the least work takes a tenth of a second, and larger examples are cut down to
# it. A mixture may grow to the second, and one axis alone to the third.
_QUICK_WORK, _MIXED_WORK, _MAX_WORK = 2**19, 2**22, 2**24
# Budget: a kernel that takes this long, as one under an interpreter may, gets no longer input.
_SLOW_SECONDS = 0.5
# Derived: primes just past the usual tiles, 1,024 threads, one block of 4,096 or 16,384, and the
# 65,535 blocks that a grid's second dimension may have.
_LONG = (263, 1031, 4099, 16411, 65537)
# Derived: either side of the usual tiles.
_EDGES = (2, 3, 5, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)
# Derived: all sizes one; all equal; and all unequal and past one large tile, or two.
_TOGETHER = ((1, 0), (12, 0), (131, 6), (293, 14))
# Budget: so many mixtures follow the planned inputs, and so many tensors get trials of their own.
_MIXTURES, _MAX_ALONE = 24, 6
_ALONE = (SIGNED, "of size 50", "of size 0.001", "all zero")


class Plan:
    def __init__(self, trials: Trials, axes: list[Axis], vary: Collection[str], seed: int) -> None:
        self._trials, self._example, self._axes, self._vary = trials, trials.example, axes, vary
        self._seeds, self._random = count(seed + 1), random.Random(seed)
        self.base = Recipe(is_dirty="calls" in vary, seed=seed)
        self._work, self._elements = work_of(self._example.program), self._example.program.work
        # What the kernel and the reference both took, for the mixtures.
        self._sizes = {axis: {axis.size} for axis in axes}
        self._modes: dict[str, list[str]] = {}
        self._layouts: dict[str, list[str]] = {}

    def __iter__(self) -> Iterator[Trial]:
        yield from self._start()
        if "calls" in self._vary:
            yield from self._calls()
        kinds = {
            "values": self._values(),
            "shapes": self._shapes(),
            "layouts": self._arrangements(),
        }
        yield from _round_robin(*(each for name, each in kinds.items() if name in self._vary))
        yield from self._mixtures()

    def _run(self, varied: str, recipe: Recipe, other: Recipe | None = None) -> Trial:
        trial = self._trials.run(recipe, other)
        self._trials.note(trial, varied)
        if trial.status == "passed" and recipe.shapes:
            for axis in self._axes:
                self._trials.sizes.setdefault(str(axis), {axis.size}).add(axis.size_in(recipe))
        return trial

    def _fresh(self, recipe: Recipe | None = None) -> Recipe:
        return replace(recipe or self.base, seed=next(self._seeds))

    def _resized(self, recipe: Recipe, axis: Axis, size: int) -> Recipe:
        return axis.resized(self._example, recipe, size)

    def _start(self) -> Iterator[Trial]:
        """The example again, or a smaller one if it is too large to try a hundred times."""
        smaller = self._smaller()
        for recipe in (smaller, self.base)[smaller is self.base :]:
            yield (trial := self._run("shapes", recipe))
            if trial.was_judged:
                self.base, self._work = recipe, trial.work or self._work
                measurement = trial.assessment and trial.assessment.measurement
                self._elements = measurement.program.work if measurement else self._elements
                self._sizes = {axis: {axis.size_in(recipe)} for axis in self._axes}
                return

    def _smaller(self) -> Recipe:
        """The longest axis is halved each time. Work falls at least as the arguments' size does."""
        example, recipe = self._example, self.base

        def elements() -> int:
            return sum(math.prod(example.shape(recipe, name)) for name in example.tensors)

        most = elements() * _QUICK_WORK / max(example.program.work, 1)
        for floor in (128, 32, 8, 2):
            while elements() > most:
                halves = {axis: axis.rounded(axis.size_in(recipe) // 2) for axis in self._axes}
                long = [a for a, half in halves.items() if floor <= half < a.size_in(recipe)]
                if not long:
                    break
                axis = max(long, key=halves.__getitem__)
                recipe = self._resized(recipe, axis, halves[axis])
        return recipe

    def _calls(self) -> Iterator[Trial]:
        if not self._example.is_repeatable:
            return
        other = self._example.redrawn(self._fresh())
        others = {calls.TWICE: self.base}
        others |= dict.fromkeys((calls.SAME_STORAGE, calls.KEPT, calls.AFTER_VALUES), other)
        for history, factor in ((calls.AFTER_LARGER, 2.0), (calls.AFTER_SMALLER, 0.5)):
            resized = other
            for axis in self._axes[:3] if "shapes" in self._vary else ():
                resized = self._resized(resized, axis, math.ceil(axis.size_in(other) * factor))
            others |= {history: resized} if resized != other else {}
        for history, each in others.items():
            yield self._run("calls", replace(self.base, history=history), each)

    def _values(self) -> Iterator[Trial]:
        example, values = self._example, self._example.values
        yield self._run("values", example.redrawn(self._fresh()))
        weights = list(example.weights.twins)
        if weights:
            yield from self._set(weights, REDRAWN)
        floats = [
            n for n in example.tensors if SIGNED in values[n].modes and n not in example.unread
        ]
        data = [name for name in floats if name not in example.ranged]
        modes = [mode for mode in (*MILD, *HARD) if mode not in (REDRAWN, *OWN_SIGN)]
        together = ((data, mode) for mode in modes)
        special = (
            ([name], mode)
            for name in example.tensors
            for mode in values[name].modes
            if name not in floats and mode != REDRAWN
        )
        numbers = (
            ([name], mode)
            for mode in (REDRAWN, DOUBLED, HALVED)
            for name, number in list(example.numbers.items())[:_MAX_ALONE]
            if mode == REDRAWN or (type(number) is int and number > 1)
        )
        alone = (
            ([name], mode) for mode in _ALONE for name in floats[:_MAX_ALONE] if [name] != data
        )
        one_signed = (n for n in floats[:_MAX_ALONE] if getattr(values[n], "has_one_sign", False))
        scaled = (([name], mode) for name in one_signed for mode in OWN_SIGN)
        held = ((weights, mode) for mode in (SIGNED, "half zeros", "of size 6"))
        kinds = together, special, self._not_finite(), numbers, scaled, held, alone
        for names, mode in _round_robin(*kinds):
            yield from self._set(names, mode)

    def _not_finite(self) -> Iterator[tuple[list[str], str]]:
        example, is_aware = self._example, handles_nan(self._example.program)
        names = [name for name in example.tensors if NAN in example.values[name].modes]
        for mode in NOT_FINITE:
            meant = names if is_aware else names[:1] if mode == NAN else example.maskable
            if mode == ALL_NAN:  # what an out= buffer may hold
                meant = [*sorted(example.unread), *example.trace.writes]
            yield from (([name], mode) for name in meant[:_MAX_ALONE] if name in names)

    def _set(self, names: list[str], mode: str) -> Iterator[Trial]:
        """All of them; or if the reference refuses that, as many as it takes."""
        values, base = self._example.values, self._example.redrawn(self._fresh())
        names = [name for name in names if name not in values or mode in values[name].modes]
        if not names:
            return
        yield (trial := self._run("values", base.with_values(dict.fromkeys(names, mode))))
        if trial.status == "invalid" and mode in (DOUBLED, HALVED) and "shapes" in self._vary:
            yield from self._with_other_shape(trial.recipe)
        elif trial.status == "invalid" and len(names) > 1:
            taken: dict[str, str] = {}
            for name in names[: 4 * _MAX_ALONE]:
                if self._trials.harness.accepts(base.with_values(taken | {name: mode})):
                    taken[name] = mode
            if not (names := list(taken)):
                return
            yield (trial := self._run("values", base.with_values(taken)))
        if trial.status == "passed" and mode not in NOT_FINITE:
            for name in names:
                self._modes.setdefault(name, []).append(mode)

    def _with_other_shape(self, recipe: Recipe) -> Iterator[Trial]:
        """A group of half the size has twice the scales."""
        for axis in equal_dims(self._example):
            for size in (axis.size_in(recipe) * 2, axis.size_in(recipe) // 2 or 1):
                if self._trials.harness.accepts(resized := self._resized(recipe, axis, size)):
                    yield self._run("values", resized)
                    return

    def _shapes(self) -> Iterator[Trial]:
        yield from _round_robin(*map(self._along, self._axes))
        for size, step in _TOGETHER if len(self._axes) > 1 else ():
            yield self._run("shapes", self._example.redrawn(self._together(size, step)))

    def _together(self, size: int, step: int) -> Recipe:
        """Each axis at once, the longest first, as far as the work allows."""
        recipe, ratios = self._fresh(), [1.0]
        for number, axis in enumerate(sorted(self._axes, key=lambda each: -each.size)):
            wanted = size + number * step
            if not self._takes_any_size(axis):
                wanted = -(-wanted // axis.size_in(recipe)) * axis.size_in(recipe)
            grown = [*ratios, max(wanted / axis.size_in(recipe), 1)]
            # Work is at most a product of the sizes, in which one counts twice, as in attention.
            factor = math.prod(grown) * max(grown)
            if (
                self._elements * factor <= 4 * _MAX_WORK
                and (self._work - self._elements) * max(grown) <= _MAX_WORK
            ):
                recipe, ratios = self._resized(recipe, axis, wanted), grown
        return recipe

    def _takes_any_size(self, axis: Axis) -> bool:
        others = self._sizes[axis] - {axis.size_in(self.base), axis.step}
        return any(each // axis.step % 2 for each in others)

    def _along(self, axis: Axis) -> Iterator[Trial]:
        size = axis.size_in(self.base)
        ragged = [size + 1 + size % 2, size - 1, size + 4, size + 8, size + 16]
        for choices in (ragged, [1, 2], [3 * size, 2 * size], [7, size // 2], [size * 3 // 4]):
            for each in dict.fromkeys(map(axis.rounded, choices)):
                if each not in self._sizes[axis] and each:
                    yield (trial := self._sized(self.base, axis, each))
                    if trial.was_judged:
                        break
        yield from self._long(axis)
        if may_be_empty(self._example, axis, self.base):
            yield self._sized(self.base, axis, 0)

    def _sized(self, base: Recipe, axis: Axis, size: int) -> Trial:
        recipe = self._resized(self._fresh(base), axis, size)
        trial = self._run("shapes", self._example.redrawn(recipe))
        if trial.status == "passed" and size:
            self._sizes[axis].add(axis.rounded(size))
        return trial

    def _long(self, axis: Axis) -> Iterator[Trial]:
        """With the other axes short. Work is taken to grow as a square until it is seen not to."""
        base = self.base
        for other in (each for each in self._axes if each is not axis):
            short = min((n for n in self._sizes[other] if n > 1), default=other.size_in(base))
            base = self._resized(base, other, short)
        size, work, power = axis.size_in(base), float(self._work), 2.0
        is_measured = False
        for long in (each for each in _LONG if each > axis.size_in(base)):
            if work * (long / size) ** power > _MAX_WORK * (1 if is_measured else 64):
                return
            for each in (long, 2 ** long.bit_length() // 2 + 256, 2 ** long.bit_length()):
                yield (trial := self._sized(base, axis, each))
                if trial.status != "declined":
                    break
            if not trial.work or trial.seconds > _SLOW_SECONDS:
                return
            if is_measured:
                power = max(math.log(trial.work / work) / math.log(each / size), 1)
            size, work, is_measured = each, trial.work, True

    def _arrangements(self) -> Iterator[Trial]:
        """All the arguments at once, and then each alone, since they may cancel or be refused."""
        example = self._example
        choices = {name: example.layouts(name) for name in example.tensors}
        if self._trials.harness.has_backward:
            choices[calls.INCOMING] = ["transposed", "a slice of wider rows", EXPANDED]
        groups: dict[str, list[str]] = {}
        for name, layouts in choices.items():
            for layout in layouts:
                groups.setdefault(layout, []).append(name)
        alone = []
        for layout, names in groups.items():
            yield (trial := self._arranged(names, layout))
            if len(names) > 1 and (layout != "at an offset" or not trial.was_judged):
                alone += [([name], layout) for name in names[:_MAX_ALONE]]
        yield from (self._arranged(*each) for each in alone[: 4 * _MAX_ALONE])

    def _arranged(self, names: list[str], layout: str) -> Trial:
        recipe = self._example.redrawn(self._fresh()).with_layouts(dict.fromkeys(names, layout))
        trial = self._run("layouts", recipe)
        if trial.status == "passed":
            for name in names:
                self._layouts.setdefault(name, []).append(layout)
        return trial

    def _mixtures(self) -> Iterator[Trial]:
        """Some faults need two things at once. With `trials=` these go on until it is spent."""
        is_open, refused = self._trials.limit is not None, 0
        for _ in count() if is_open else range(_MIXTURES):
            refused += 1
            if not (recipe := self._mixture()).is_example:
                yield (trial := self._run("mixtures", recipe))
                refused *= trial.status == "invalid"
            if refused > _MIXTURES:
                return

    def _mixture(self) -> Recipe:
        pick, recipe = self._random, self._fresh()
        if "shapes" in self._vary:
            room = max(_MIXED_WORK / self._work, 2)
            for axis in pick.sample(self._axes, len(self._axes)):
                size, known = axis.size_in(recipe), self._sizes[axis]
                takes_any = self._takes_any_size(axis)
                sizes = sorted({*known, *map(axis.rounded, _EDGES if takes_any else ())})
                chosen = pick.choice(
                    [each for each in sizes if (each / size) ** 2 <= room or each <= size]
                )
                recipe, room = (
                    self._resized(recipe, axis, chosen),
                    room / max(chosen / size, 1) ** 2,
                )
        if "values" in self._vary:
            recipe = self._example.redrawn(recipe)
            shared = pick.choice([*MILD, *HARD])
            for name, modes in self._modes.items():
                if name not in self._example.ranged and pick.random() < 0.7:
                    is_shared = shared in modes and pick.random() < 0.7
                    recipe = recipe.with_values({name: shared if is_shared else pick.choice(modes)})
        taken = (pair for pair in self._layouts.items() if pick.random() < 0.3)
        return recipe.with_layouts({name: pick.choice(layouts) for name, layouts in taken})


def _round_robin(*kinds: Iterator[Item]) -> Iterator[Item]:
    """So that a short search has some of each."""
    for turn in zip_longest(*kinds):
        yield from filter(None, turn)
