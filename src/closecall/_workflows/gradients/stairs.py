"""Rounding that no table of nearby values sees.

After cancellation, as in the tail of 1 + erf(x), one rounding error holds over a long stretch. The
slope along that stretch is not the function's, and the jump at its end is no kink.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.formats import Format
from ..._program.tensors import finite
from .differences import Curve, measure_noise, span_for, steps_for

# Derived: what a parabola leaves of a smooth curve grows 8 or 16 times as the step doubles, for as
# long as it is a small share of the value.
_SUDDEN, _SMALL_SHARE = 32.0, 1 / 64
# Calibrated: a function rises far above its stairs. One that is merely small does not.
_STAIR_SHARE = 2.0**-10
# Calibrated: bisection takes half of the format's bits, to get down to one stair among thousands.
# What is left must be far more than a kink would leave, or the input's own rounding.
_HALVINGS_PER_BIT, _KEPT_POWER = 1 / 2, 1 / 4
# Budget: so many outputs are looked at that closely, and speak for the others.
_EXAMINED = 5


class _Jumps(NamedTuple):
    sizes: Tensor  # for each output, its first sudden departure from a parabola; or zero
    steps: Tensor  # at which that came
    largest_value: float


def stair_heights(path: Curve, format: Format, highest: Tensor) -> Tensor | None:
    """For each output, if the function has stairs no higher than `highest`."""
    centre, span = path(0.0), span_for(format)
    sigma = finite(measure_noise(path, span).sigma)
    right, left = (_first_jumps(path, sign, centre, sigma, format) for sign in (1, -1))
    if not (largest := max(right.largest_value, left.largest_value)):
        return highest
    sizes = torch.stack([right.sizes, left.sizes])
    heights, sides = sizes.where(sizes <= highest.clamp_max(_STAIR_SHARE * largest), 0).max(0)
    steps, found = right.steps.where(sides == 0, left.steps), heights.nonzero().flatten().tolist()
    examined = found[:: len(found) // _EXAMINED + 1]
    jumps = [_is_jump(path, float(steps[at]), at, float(heights[at]), format) for at in examined]
    if 2 * sum(jumps) <= len(jumps):
        return None
    # An output that has cancelled to zero may lie far from the first stair.
    is_lost = (centre == 0) & (path(span) == 0) & (path(-span) == 0)
    return heights.maximum(sigma).where(~is_lost, heights[found].median())


def _first_jumps(path: Curve, sign: int, centre: Tensor, sigma: Tensor, format: Format) -> _Jumps:
    own = format.eps * centre.abs()
    changes: list[Tensor] = []
    sizes, steps, so_far = (torch.zeros_like(centre) for _ in range(3))
    usual, largest = sigma, 0.0  # until there is a shorter step to go by
    for step in steps_for(format, stride=1):
        values = path(sign * step)
        changes = [*changes[-2:], values - centre]
        largest = max(largest, float(finite(values).abs().max()))
        if len(changes) == 3:
            jump = (changes[2] - 6 * changes[1] + 8 * changes[0]).abs()  # 0 for a parabola
            is_first = (sizes == 0) & (so_far <= _SMALL_SHARE * centre.abs())
            is_first &= jump > _SUDDEN * usual.maximum(own)
            sizes[is_first], steps[is_first] = jump[is_first], sign * step
            usual = so_far = so_far.maximum(jump)
    return _Jumps(sizes, steps, largest)


def _is_jump(path: Curve, step: float, at: int, height: float, format: Format) -> bool:
    """Whether one output's change stays, as bisection closes in on where it is greatest."""
    start = float(path(0.0)[at])
    trend = (float(path(step / 4)[at]) - start) / (step / 4)

    def point(t: float) -> tuple[float, float]:
        return t, float(path(t)[at]) - start - trend * t

    low, high, changes = (0.0, 0.0), point(step), []
    for _ in range(int(_HALVINGS_PER_BIT * format.fraction_bits)):
        middle = point((low[0] + high[0]) / 2)
        is_early = abs(middle[1] - low[1]) > abs(high[1] - middle[1])
        low, high = (low, middle) if is_early else (middle, high)
        changes.append(abs(high[1] - low[1]))
    return changes[-1] > max(float(format.eps**_KEPT_POWER) * height, changes[-3:][0] / 2)
