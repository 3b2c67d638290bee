"""Where the true elements of a mask lie, gathered a window at a time without keeping the mask."""

import math

import numpy as np

from ..._core.finding import Ranges
from ..convert import Array
from ..windows import Window, positions_in, whole

# Budget: as many positions as a report lists.
_EARLIEST = 3


class MaskSummary:
    """Positions are in row-major order. `max_flags` is the most flags to keep for one axis."""

    def __init__(self, shape: tuple[int, ...], max_flags: float = math.inf) -> None:
        self.shape = shape
        self.count = 0
        self.ranges: Ranges = ()  # the first and last true index along each axis
        self.earliest: list[int] = []
        self.last = 0
        # For each axis, which of its indices hold a true element; and which rows do.
        flagged = [
            axis for axis, length in enumerate(shape) if len(shape) > 1 and length <= max_flags
        ]
        self.slices = {axis: np.zeros(shape[axis], bool) for axis in flagged}
        has_rows = len(shape) > 2 and math.prod(shape[:-1]) <= max_flags
        self.rows = np.zeros(shape[:-1], bool) if has_rows else None
        self._divisor = 0  # of all the distances between true elements

    @classmethod
    def of(cls, mask: Array) -> "MaskSummary":
        summary = cls(mask.shape)
        summary.add(whole(mask.shape), mask)
        return summary

    @property
    def stride(self) -> int | None:
        """The step between true elements that are evenly spaced and not adjacent."""
        step = self._divisor
        is_even = step > 1 and self.last - self.earliest[0] == step * (self.count - 1)
        return step if is_even else None

    def add(self, window: Window, mask: Array) -> None:
        count = int(np.count_nonzero(mask))
        self.count += count
        if count and self.shape:
            self._add_positions(window, mask)
            self._add_lines(window, mask)

    def _add_positions(self, window: Window, mask: Array) -> None:
        local = np.array([*first_true(mask, _EARLIEST), mask.tobytes().rfind(1)])
        *earliest, last = positions_in(window, local, self.shape).tolist()
        origin = (self.earliest or earliest)[0]
        self.earliest = sorted(self.earliest + earliest)[:_EARLIEST]
        self.last = max(self.last, last)
        self._divisor = math.gcd(self._divisor, *(each - origin for each in earliest))
        if self._divisor != 1:
            positions = positions_in(window, np.flatnonzero(mask), self.shape)
            self._divisor = math.gcd(self._divisor, int(np.gcd.reduce(positions - origin)))

    def _add_lines(self, window: Window, mask: Array) -> None:
        hits = [mask]
        if mask.ndim > 1:
            rows = np.asarray(mask.any(axis=-1))
            hits = [
                *(_any_along(rows, axis) for axis in range(rows.ndim)),
                _any_along(mask, rows.ndim),
            ]
            if self.rows is not None:
                self.rows[window[:-1]] |= rows
        for axis, flags in self.slices.items():
            flags[window[axis]] |= hits[axis]
        found = [
            (span.start + int(hit.argmax()), span.start + hit.tobytes().rfind(1))
            for span, hit in zip(window, hits, strict=True)
        ]
        self.ranges = tuple(
            (min(old[0], new[0]), max(old[1], new[1]))
            for old, new in zip(self.ranges or found, found, strict=True)
        )


def bounds(mask: Array) -> Ranges | None:
    """The first and last true index along each axis. None for a scalar, or if none is true."""
    if mask.ndim == 0 or not mask.any():
        return None
    hits = (np.flatnonzero(_any_along(mask, axis)) for axis in range(mask.ndim))
    return tuple((int(each[0]), int(each[-1])) for each in hits)


def _any_along(mask: Array, axis: int) -> Array:
    """For each index along `axis`, whether its slice holds a true element."""
    return np.asarray(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))


def first_true(mask: Array, most: int) -> list[int]:
    """The first few true positions, without listing the others."""
    flags, found, start = mask.ravel(), list[int](), 0
    while len(found) < most and start < flags.size:
        start += int(flags[start:].argmax())
        if not flags[start]:
            break
        found.append(start)
        start += 1
    return found
