"""Other values for an integer tensor: an index stays in range, and a length within its size."""

import math

import torch
from torch import Tensor

from .floats import Codes, Mask, Values, thinned
from .recipe import REDRAWN, Shape
from .uses import Uses

REPEATED, EXTREME, SPECIAL = "repeated", "at both ends of its range", "with special values"
ZEROS, EMPTY_PARTS, LARGER = "some zeros", "with empty parts", "in the thousands"
# Derived: past the whole numbers that bfloat16 and float16 hold, as a long context's positions are.
_LARGE = 2**13
# Calibrated: what a random draw shows less often than this is taken as meant.
_CHANCE = 0.02
Sizes = dict[int, list[int]]


class Partition(Values):
    """How a packed dimension is cut: as the parts' "sizes", their "ends", or 0 and their ends."""

    modes = (REDRAWN, EMPTY_PARTS)

    def __init__(self, total: int, form: str) -> None:
        self._total, self._form = total, form

    def draw(self, shape: Shape, mode: str | None, sizes: Sizes) -> Tensor | None:
        (total, *others), parts = {*sizes[self._total]}, shape[0] - (self._form == "offsets")
        if others or not 1 <= parts <= total:
            return None
        cuts = torch.randperm(total - 1)[: parts - 1] + 1
        if mode == EMPTY_PARTS:
            cuts[::2] = torch.cat([cuts[1::2], torch.tensor([0])])[: len(cuts[::2])]
        offsets = torch.cat([torch.tensor([0]), cuts.sort().values, torch.tensor([total])])
        return {"offsets": offsets, "ends": offsets[1:], "sizes": offsets.diff()}[self._form]


def _partition(x: Tensor, uses: Uses, sizes: set[int]) -> Partition | None:
    if x.ndim != 1 or len(x) < 2 or x.min() < 0 or any(not may for _, may in uses.bounds):
        return None
    if (x.diff() >= 0).all() and (last := int(x[-1])) in sizes and x[0] < last:
        return Partition(last, "ends" if x[0] else "offsets")
    total = int(x.sum())
    return Partition(total, "sizes") if total in sizes and not uses.bounds else None


class Integers(Values):
    def __init__(self, example: Tensor, uses: Uses) -> None:
        kept, self._uses = thinned(example), uses
        self._special = {*uses.special, *(kept[kept < 0].tolist() if uses.bounds else ())}
        self._is_plain = ~torch.isin(kept, torch.tensor([*self._special], dtype=torch.int64))
        plain = kept[self._is_plain] if self._is_plain.any() else kept.new_zeros(1)
        self._sample, self._low, self._high = kept, int(plain.min()), int(plain.max())
        self._is_length = bool(uses.bounds) and all(may_equal for _, may_equal in uses.bounds)
        rows = example.reshape(-1, example.shape[-1] if example.ndim else 1)
        width, steps = rows.shape[1], rows.diff()
        # 0, 1, 2 is the plainest of indices, and no promise.
        self._is_ramp = width > 1 and bool((steps == 1).all())
        is_sorted = bool((steps >= 0).all()) and self._high > self._low
        self._is_sorted = is_sorted and math.lgamma(width + 1) * len(rows) > -math.log(_CHANCE)
        self._is_sorted |= is_sorted and width > 2 and not (uses.bounds or rows[:, 0].any())
        self._is_sorted &= not (self._is_ramp and uses.bounds)
        self._starts_at_zero = not rows[:, 0].any()  # as offsets do
        self._is_distinct = self._has_distinct_rows(rows, example.ndim)
        # Two stores may be of one value, and two offsets those of an empty part.
        may_repeat = uses.overwrites or self._is_sorted or not self._is_distinct
        self.kept = "sorted" if self._is_sorted else None if may_repeat else "without repeats"
        allowed = {
            REDRAWN: True,
            EXTREME: not self._is_distinct,
            REPEATED: may_repeat,
            SPECIAL: bool(self._special),
            ZEROS: self._is_length,
            LARGER: uses.is_number and not (uses.bounds or self._special),
        }
        self.modes = tuple(mode for mode, is_allowed in allowed.items() if is_allowed)

    def _has_distinct_rows(self, rows: Tensor, ndim: int) -> bool:
        """By design: the slots of a cache, a permutation, the experts of a token."""
        ordered, width = rows.sort().values, rows.shape[1]
        if ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any():
            return False
        if self._uses.overwrites:
            return True
        count = self._top({}) + 1
        odds = sum(math.log1p(-min(i / count, 0.99)) for i in range(min(width, 999))) * len(rows)
        is_set = (
            ndim > 1 or (width == count and not self._uses.accumulates) or not self._uses.bounds
        )
        return is_set and odds < math.log(_CHANCE) and not (self._is_ramp and self._uses.bounds)

    def _top(self, sizes: Sizes) -> int:
        """The largest valid value. Of the dimensions that may bound it, the smallest counts."""
        if not self._uses.bounds:
            bounds = (
                min(now) - (size > self._high) for size, now in sizes.items() if size >= self._high
            )
            return min([self._high, *bounds])
        shrunk = math.prod(
            min(1, *(each / size for each in now)) for size, now in sizes.items() if size
        )
        return min(
            min(sizes.get(size, [int(size * shrunk)])) - (not may_equal)
            for size, may_equal in self._uses.bounds
        )

    def draw(self, shape: Shape, mode: str | None, sizes: Sizes) -> Tensor | None:
        if not math.prod(shape):
            return torch.zeros(shape, dtype=torch.int64)
        top = max(_LARGE, self._high) if mode == LARGER else self._top(sizes)
        low = min(self._low, top) if not self._uses.bounds else int(self._is_length)
        if mode and self._low == self._high and not self._uses.bounds:  # a constant hides faults
            low, top = min(low, 1), max(top, 2 * self._uses.is_number)
        if top < max(low, 0) and self._high >= 0:
            return None
        if mode is None and self._is_ramp and self._low + shape[-1] - 1 <= top:
            return (self._low + torch.arange(shape[-1])).expand(shape)
        if (x := self._plain(shape, mode, low, top)) is None:
            return None
        if mode == SPECIAL:
            special = torch.tensor(sorted(self._special))
            is_special = torch.arange(x.numel()).reshape(shape) % 3 == 1
            return torch.where(is_special, special[torch.randint(len(special), shape)], x)
        if self._is_sorted:
            x = x.sort().values
            x[..., 0] *= not self._starts_at_zero
            return x
        chosen = torch.randint(len(self._sample), shape)
        return torch.where(
            self._is_plain[chosen] | (self._sample[chosen] >= 0), x, self._sample[chosen]
        )

    def _plain(self, shape: Shape, mode: str | None, low: int, top: int) -> Tensor | None:
        count = top + 1 - low
        if self._is_distinct and shape and mode != REPEATED:
            return _distinct(shape, count, low, self._uses.overwrites)
        x = torch.randint(low, top + 1, shape)
        if mode is None and self._low == self._high:  # such as lengths that are all full
            return torch.full(shape, top if self._is_length else min(self._high, top))
        if mode == REPEATED:
            return x.flatten()[torch.randint(min(x.numel(), 3), shape)]
        if mode == EXTREME:
            return torch.where(torch.arange(x.numel()).reshape(shape) % 2 == 0, top, low)
        return x.masked_fill(torch.rand(shape) < 0.5, 0) if mode == ZEROS else x


def _distinct(shape: Shape, count: int, low: int, is_everywhere: bool) -> Tensor | None:
    if math.prod(shape) <= count <= 2**24 and (is_everywhere or len(shape) == 1):
        return low + torch.randperm(count)[: math.prod(shape)].reshape(shape)
    if shape[-1] > count or math.prod(shape[:-1]) * count > 2**24:
        return None
    return low + torch.rand(*shape[:-1], count).argsort()[..., : shape[-1]]


def integer_values(example: Tensor, name: str, uses: Uses, sizes: set[int]) -> Values:
    x = example.long()
    low, high = int(x.min()), int(x.max())
    is_flag = 0 <= low <= high <= 1 and not uses.bounds and (low < high or "mask" in name.lower())
    if example.dtype == torch.bool or is_flag:
        return Mask(x, 0, 1)
    if example.dtype not in (torch.int32, torch.int64) and not uses.bounds:
        return Codes(x)
    # Quantised codes may come as int32, and have a range of their own.
    uses.is_number &= example.dtype == torch.int64 or "pos" in name.lower()
    is_data = not uses.bounds and (
        low < -1 or (high > max(sizes, default=0) and not uses.is_number)
    )
    return _partition(x, uses, sizes) or (Codes(x) if is_data else Integers(x, uses))
