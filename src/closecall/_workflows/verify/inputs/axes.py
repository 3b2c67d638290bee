"""Which sizes are tied and which are free, found by asking the reference.

An axis is a smallest set of dimensions that it lets grow and shrink together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, islice

import torch

from .example import Example
from .recipe import Recipe

Dim = tuple[str, int]  # a tensor's name, and a position in its shape

# Budget: most runs raise at once, and so many cover all sets of up to four among ten dimensions.
_MAX_SETS = 400
# Budget: larger sizes are halved while the reference is being asked.
_QUICK_SIZE, _QUICK_ELEMENTS = 64, 2**18


@dataclass(frozen=True)
class Axis:
    dims: tuple[Dim, ...]
    sizes: tuple[int, ...]  # in the example. They keep their ratios, and the first is the axis's
    step: int = 1  # its size is a multiple of this

    @property
    def size(self) -> int:
        return self.sizes[0]

    def size_in(self, recipe: Recipe) -> int:
        name, dim = self.dims[0]
        return recipe.shapes[name][dim] if name in recipe.shapes else self.size

    def rounded(self, size: int) -> int:
        return -(-size // self.step) * self.step

    def resized(self, example: Example, recipe: Recipe, size: int) -> Recipe:
        shapes = dict(recipe.shapes)
        for (name, dim), own in zip(self.dims, self.sizes, strict=True):
            shape = list(shapes.get(name, example.tensors[name].shape))
            shape[dim] = own * self.rounded(size) // self.size
            shapes[name] = tuple(shape)
        changed = {name: s for name, s in shapes.items() if s != example.tensors[name].shape}
        return replace(recipe, shapes=changed)

    def __str__(self) -> str:
        return "{}.shape[{}]".format(*self.dims[0])


def find_axes(example: Example, is_late: Callable[[], bool]) -> list[Axis]:
    return _Finder(example, is_late).axes()


def equal_dims(example: Example) -> list[Axis]:
    """Each set of dimensions that have one size, whether the reference lets it vary or not."""
    finder = _Finder(example, lambda: False)
    return [finder.axis(dims) for dims in finder.groups().values()]


def may_be_empty(example: Example, axis: Axis, base: Recipe) -> bool:
    """Some ops take a short cut then, and give a shape that continues none of their others."""
    sizes = 0, axis.size_in(base), 2 * axis.size_in(base)
    found = [_result_shapes(example, axis.resized(example, base, size)) for size in sizes]
    empty, own, doubled = ([n for shape in shapes or () for n in shape] for shapes in found)
    is_alike = found[0] is not None and len(empty) == len(own) == len(doubled)
    return is_alike and all(a == b or b != c for a, b, c in zip(empty, own, doubled, strict=True))


def _result_shapes(example: Example, recipe: Recipe) -> list[torch.Size] | None:
    inputs = example.build(recipe)
    launch = inputs and example.launch(inputs.call, is_strict=True)
    return [each.shape for each in example.results(launch)] if launch else None


class _Finder:
    def __init__(self, example: Example, is_late: Callable[[], bool]) -> None:
        self._example, self._is_late, self._base = example, is_late, Recipe()
        self._sizes = {
            (name, dim): size
            for name in example.free
            for dim, size in enumerate(example.tensors[name].shape)
            if example.tensors[name].numel() > 1
        }

    def groups(self) -> dict[int, list[Dim]]:
        groups: dict[int, list[Dim]] = {}
        for dim, size in self._sizes.items():
            groups.setdefault(size, []).append(dim)
        return groups

    def axes(self) -> list[Axis]:
        groups = self.groups()
        ones = groups.pop(1, [])
        self._make_quick(list(groups.values()))
        found = [axis for group in groups.values() for axis in self._joined(self._among(group))]
        taken = {dim for axis in found for dim in axis.dims}
        rest = [left for group in groups.values() if (left := [d for d in group if d not in taken])]
        found += self._smallest(rest, self._goes_both_ways, 2)  # such as a gate of half the width
        stepped = [*map(self._with_step, found), *self._among_ones(ones)]
        return sorted(stepped, key=lambda axis: list(self._sizes).index(axis.dims[0]))

    def axis(self, dims: Sequence[Dim]) -> Axis:
        dims = sorted(dims, key=list(self._sizes).index)
        sizes = tuple(self._sizes[dim] for dim in dims)
        return Axis(tuple(dims), sizes, sizes[0] // math.gcd(*sizes))

    def _accepts(self, *changes: tuple[Axis, int]) -> bool:
        return self._result_shapes(*changes) is not None

    def _result_shapes(self, *changes: tuple[Axis, int]) -> list[torch.Size] | None:
        recipe = self._base
        for axis, size in changes:
            recipe = axis.resized(self._example, recipe, size)
        return None if self._is_late() else _result_shapes(self._example, recipe)

    def _make_quick(self, groups: list[list[Dim]]) -> None:
        if sum(x.numel() for x in self._example.tensors.values()) <= _QUICK_ELEMENTS:
            return
        for axis in map(self.axis, groups):
            size = axis.size >> max((axis.size // _QUICK_SIZE).bit_length() - 1, 0)
            if size < axis.size and self._accepts((axis, size)):
                self._base = axis.resized(self._example, self._base, size)

    def _grows(self, axis: Axis) -> bool:
        return self._accepts((axis, 2 * axis.size_in(self._base)))

    def _shrinks(self, axis: Axis) -> bool:
        size = axis.size_in(self._base)
        smaller = {axis.rounded(each) for each in (size // 2, size - size // 4, size - 1)}
        return any(self._accepts((axis, each)) for each in sorted(smaller) if each < size)

    def _goes_both_ways(self, axis: Axis) -> bool:
        return self._grows(axis) and self._shrinks(axis)

    def _among(self, group: list[Dim]) -> list[Axis]:
        """Dimensions of one size. A reference that slices lets one of two tied ones grow alone."""
        # The reference does not say what an argument that it never reads is tied to.
        is_whole = any(name in self._example.unread for name, _ in group)
        parts = [group] if is_whole else [[dim] for dim in group]
        found = self._smallest(parts, self._goes_both_ways)
        left = [dim for dim in group if not any(dim in axis.dims for axis in found)]
        if left and (self._grows(rest := self.axis(left)) or self._shrinks(rest)):
            found.append(rest)
        elif len(left) > 1 and not is_whole:  # up to a limit, such as a table's length
            found += self._smallest([[dim] for dim in left], self._shrinks, 2)
        return found

    def _joined(self, axes: list[Axis]) -> list[Axis]:
        """Some sizes are free only since the reference has no cause to compare them."""
        joined: list[Axis] = []
        for axis in axes:
            twin = next((each for each in joined if self._are_twins(each, axis)), None)
            joined = [each for each in joined if each is not twin]
            joined.append(self.axis([*axis.dims, *(twin.dims if twin else ())]))
        return joined

    def _are_twins(self, first: Axis, second: Axis) -> bool:
        names = [{name for name, _ in axis.dims} for axis in (first, second)]
        if first.dims[0][1] != second.dims[0][1]:
            return False
        if not any(names[0] & each and names[1] & each for each in self._example.sources):
            return True  # they never meet, as the queries and keys of a rotary embedding
        # Tensors of one shape, and sizes that no result has: the heads of keys and of values.
        shapes = {self._example.tensors[name].shape for name in names[0] | names[1]}
        doubled = (((axis, 2 * axis.size_in(self._base)),) for axis in (first, second))
        return len(shapes) == 1 and all(
            self._result_shapes(*each) == self._result_shapes() for each in doubled
        )

    def _smallest(
        self, parts: list[list[Dim]], is_free: Callable[[Axis], bool], fewest: int = 1
    ) -> list[Axis]:
        def sets() -> Iterator[tuple[list[Dim], ...]]:
            for count in range(fewest, len(parts) + 1):
                yield from (s for s in combinations(parts, count) if all(p in left for p in s))

        found, left = [], list(parts)
        for chosen in islice(sets(), _MAX_SETS):
            if is_free(axis := self.axis([dim for part in chosen for dim in part])):
                found.append(axis)
                left[:] = [part for part in left if part not in chosen]
        return found

    def _among_ones(self, ones: list[Dim]) -> list[Axis]:
        """A size of one broadcasts, so it may grow alone although it is tied."""

        @cache
        def taken(axis: Axis) -> list[int]:
            """Two sizes. One alone may be that of the dimension that it is broadcast along."""
            pairs = ((5, 7), (2, 4), (2, 3), (3, 9))
            return next(([*p] for p in pairs if all(self._accepts((axis, n)) for n in p)), [])

        def grows(axis: Axis) -> bool:
            return bool(taken(axis))

        def are_tied(first: Axis, second: Axis) -> bool:
            sizes = [*taken(first), 5][0], [7, *taken(second)][-1]
            return not self._accepts((first, sizes[0]), (second, sizes[1]))

        merged: list[Axis] = []
        for axis in self._smallest([[dim] for dim in ones], grows):
            tied = [other for other in merged if are_tied(axis, other)]
            dims = [dim for each in (*tied, axis) for dim in each.dims]
            merged = [*(each for each in merged if each not in tied), self.axis(dims)]
        # What is broadcast along one dimension, as a bias is, may be meant to be along the others.
        moved = {dim for axis in merged for dim in axis.dims}
        broadcast = {name for name, dim in ones if (name, dim) not in moved}
        return [
            axis
            for axis in self._joined(merged)
            if not any(name in broadcast | self._example.unread for name, _ in axis.dims)
            if grows(axis)
        ]

    def _with_step(self, axis: Axis) -> Axis:
        size = axis.size_in(self._base)
        steps = (step for step in range(axis.step, size + 1, axis.step) if size % step == 0)
        fits = (
            s
            for s in steps
            if self._accepts((axis, size + s)) or (size > s and self._accepts((axis, size - s)))
        )
        return replace(axis, step=next(fits, axis.step))
