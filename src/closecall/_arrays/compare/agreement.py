"""How closely two arrays agree, as plain measurements. None of them says that either is right."""

import math
from typing import Any

import numpy as np

from ..._core.formats import BFLOAT16, Format, round_up
from ..convert import Array
from ..numerics import is_same, norm, ulp, zero_where
from ..windows import Sides

# Cited: the defaults of torch.testing.assert_close, which most tests leave as they are.
_USUAL_RTOL = {"float64": 1e-7, "float32": 1.3e-6, "float16": 1e-3, "bfloat16": 1.6e-2}
# Budget: rows of the table by magnitude. The lowest takes in this share of the smallest elements.
_BANDS, _TAIL = 5, 0.01


@np.errstate(all="ignore")
def agreement(sides: Sides) -> dict[str, Any] | None:
    """None for integers and empty arrays, which have no digits to agree in."""
    if sides.format is None or not sides.size:
        return None
    stats = _BinadeStats(sides.format, np.finfo(sides.dtype).dtype)
    for window in sides.windows():
        stats.add(*sides.read(window))
    return {"bits": stats.bits(), "passing": stats.passing(), "by_magnitude": stats.bands()}


class _BinadeStats:
    """The count and the largest error for each binade of the expected values, and the totals."""

    def __init__(self, format: Format, real: np.dtype[Any]) -> None:
        self._format, self._real = format, np.finfo(real)
        # assert_close works in the arrays' own dtype, and rounds up to four times by half an ulp.
        self._margin = 1 + 2 * min(format.eps, BFLOAT16.eps)
        self._usual_rtol = _USUAL_RTOL.get(format.name)
        self._max_rel = self._beyond_usual = self._error_norm = self._size_norm = 0.0
        self._has_non_finite_mismatch = False
        # Zero comes first, then the subnormals, then each binade.
        slots = 1 + (1 << self._real.nexp)
        self._counts, self._largest = np.zeros(slots, np.int64), np.zeros(slots, real)

    def add(self, actual: Array, expected: Array) -> None:
        error, size = np.abs(actual - expected).ravel(), np.abs(expected).ravel()
        if not np.isfinite(error.max()):
            non_finite = ~np.isfinite(error)
            same = is_same(actual, expected)
            self._has_non_finite_mismatch |= bool((non_finite & ~same.ravel()).any())
            error, size = zero_where(error, non_finite), zero_where(size, non_finite)
            self._counts[0] -= np.count_nonzero(non_finite)
        slots = (size.view(f"i{size.itemsize}") >> self._real.nmant).astype(np.intp, copy=False)
        if size.min() > 0:
            self._add_slots(slots, error, first=1)
        else:
            self._add_slots(slots + (size > 0), error, first=0)
        self._size_norm = math.hypot(self._size_norm, norm(size))
        if error.max() > 0:
            self._error_norm = math.hypot(self._error_norm, norm(error))
            self._max_rel = max(self._max_rel, float(np.nanmax(error / size)))
            beyond = error - (self._usual_rtol or 0) / self._margin * size
            self._beyond_usual = max(self._beyond_usual, float(beyond.max()))

    def _add_slots(self, slots: Array, error: Array, first: int) -> None:
        counts, largest = self._counts[first:], self._largest[first:]
        counts += np.bincount(slots, minlength=counts.size)
        if (is_larger := error > largest.take(slots, mode="wrap")).any():
            np.maximum.at(largest, slots[is_larger], error[is_larger])

    def bits(self) -> float | None:
        """Of the whole array by its norm, up to the bits that the format has."""
        if self._has_non_finite_mismatch or not self._counts.any():
            return None
        if self._error_norm >= self._size_norm and self._error_norm:
            return 0.0
        most = self._format.fraction_bits + 1.0
        bits = math.log2(self._size_norm / self._error_norm) if self._error_norm else most
        return math.floor(10 * min(bits, most)) / 10

    def passing(self) -> list[dict[str, float]]:
        """The least atol with no rtol, the least with the usual rtol, and the least rtol alone."""
        if self._has_non_finite_mismatch:
            return []
        atol, beyond, rtol = (
            round_up(each * self._margin)
            for each in (float(self._largest.max()), self._beyond_usual, self._max_rel)
        )
        pairs = [(0.0, atol)]
        if self._usual_rtol and 0 < beyond <= atol / 2:  # or it adds nothing to the first
            pairs.append((self._usual_rtol, beyond))
        if 0 < rtol < 1:  # from 1 up, zeros would pass
            pairs.append((rtol, 0.0))
        return [{"rtol": rtol, "atol": atol} for rtol, atol in pairs]

    def bands(self) -> list[dict[str, Any]]:
        """From the largest expected values down. NaN and infinity are in none of them."""
        used = np.flatnonzero(self._counts[1:]) + 1
        counts = self._counts[used]
        tail = int(np.searchsorted(np.cumsum(counts), _TAIL * counts.sum()))
        groups = [each for each in np.array_split(used[tail:], _BANDS) if each.size]
        groups[:1] = [np.concatenate([used[:tail], each]) for each in groups[:1]]
        zeros = [np.array([0])] if self._counts[0] else []
        return [self._band(slots) for slots in (*reversed(groups), *zeros)]

    def _band(self, slots: Array) -> dict[str, Any]:
        starts = np.where(slots > 1, np.ldexp(1.0, slots + self._real.minexp - 2), 0.0)
        largest = self._largest[slots].astype(np.float64)
        return {
            "from": float(starts[0]),
            "below": float(np.ldexp(1.0, slots[-1] + self._real.minexp - 1)) if slots[0] else 0.0,
            "total": int(self._counts[slots].sum()),
            "max_abs": float(largest.max()),
            "max_ulp": float((largest / ulp(starts, self._format)).max()) if slots[0] else None,
        }
