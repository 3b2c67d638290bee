"""Measure the trace of a fault in an error, even far below the output's own rounding."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._rounding.envelope import Effort
from .._rounding.noise import finite
from .._rounding.stages import gauges
from .._tape.execute import widen
from .case import Case

# Student's t with 32 degrees of freedom passes 5.5 twice in a million.
_LANES, _SIGMAS = 32, 5.5
# Noise in n independent parts comes within a share r of a given error by a chance of r^n at most.
_MAX_CHANCE = 1e-5
# The lanes are the noisiest correct kernel, give or take this factor.
_MAX_NOISE = 2.0
# An amplitude is what it seems within this many sigma, and this much more: a kernel's fault and
# its roundings do not quite add up.
_DOUBT_SIGMAS, _SLACK = 3.0, 0.05


class Meter:
    """Weighs errors by sigma, and counts them from `origin`, a correct kernel's output."""

    def __init__(self, case: Case, origin: Tensor) -> None:
        self.case, self.origin = case, origin
        self._actual = case.stored(widen(case.actual))  # a kernel may return a wider dtype
        self._weight = finite(1 / case.gauge.sigma) * self._actual.isfinite()
        self._stored = case.stored(origin)
        self.error = self.weighted(self._actual - self._stored)
        self.energy = self.unexplained(origin)

    def weighted(self, difference: Tensor) -> Tensor:
        return finite(difference * self._weight)

    def shown_by(self, output: Tensor) -> Tensor:
        """What `error` would be, had the kernel worked out `output`."""
        return self.weighted(self.case.stored(output) - self._stored)

    def unexplained(self, output: Tensor) -> float:
        """The sum of the squares of the kernel's distances from `output`, before its last rounding.

        That rounding adds the same variance to any value, and is taken off in each element.
        """
        whole = self.weighted(self._actual - output).square()
        rounding = self.weighted(self.case.stored(output) - output).square()
        return max(float((whole - rounding).sum()), 0.0)

    @cached_property
    def lanes(self) -> Tensor:
        """Of the sampled elements. What the origin has already is no longer noise."""
        (gauge,) = gauges(self.case.program, self.case.terms, Effort(_LANES))
        samples, weight = gauge.envelope.samples, gauge.sampled(self._weight)
        lanes = finite(samples * weight) if len(samples) else weight[None] * 0
        known = _unit(gauge.sampled(self.weighted(self.origin - gauge.exact)))
        return lanes - torch.outer(lanes @ known, known)

    @cached_property
    def fewest_values(self) -> int:
        """In any one step: a kernel may round nothing but the statistic of each row."""
        values = (node.results[0] for node in self.case.nodes())
        sizes = (value.size for value in values if self.case.storage.is_from_data(value))
        return min(sizes, default=self.error.numel())


@dataclass(frozen=True)
class Trace:
    """The error along one direction, in units of the fault that would give `output`."""

    meter: Meter
    output: Tensor
    direction: Tensor

    @cached_property
    def amplitude(self) -> float:
        """Near 1 if the kernel has the fault, and near 0 if it has not."""
        return self.amplitude_of(self.meter.error)

    def amplitude_of(self, error: Tensor) -> float:
        return float((error * self.direction).sum()) * self._per_unit

    @cached_property
    def left(self) -> float:
        """The share of the error that the fault does not give."""
        return math.sqrt(self.meter.unexplained(self.output) / self.meter.energy)

    def could_be(self, amplitude: float) -> bool:
        noise = max(self._by_lanes(self.left), self._by_slices, self._rest.norm().item())
        return abs(self.amplitude - amplitude) <= _DOUBT_SIGMAS * noise * self._per_unit + _SLACK

    @property
    def is_too_faint(self) -> bool:
        """To change the stored output at all."""
        return not self._per_unit

    def is_beyond_luck(self) -> bool:
        """Of elements that each err by themselves. This needs no lanes."""
        noise = (self.meter.error * self.direction).norm().item()
        return self._stands_out(noise) or _is_unlikely(max(self.left, self._grain), self._elements)

    def is_beyond_shared_noise(self) -> bool:
        """Such as that of a rounded statistic, which moves its whole row one way."""
        if self._stands_out(max(self._by_lanes(1.0), self._by_slices)):
            return True
        left = max(self.left, self._grain / math.sqrt(self._elements))
        return _is_unlikely(left, min(self._freedom, self.meter.fewest_values))

    def _stands_out(self, noise: float) -> bool:
        return self.amplitude > _SIGMAS * noise * self._per_unit

    @cached_property
    def _predicted(self) -> Tensor:
        return self.meter.shown_by(self.output)

    @cached_property
    def _per_unit(self) -> float:
        unit = float((self._predicted * self.direction).sum())
        return 1 / unit if unit > 0 else 0.0

    @cached_property
    def _rest(self) -> Tensor:
        return (self.meter.error - self.amplitude * self._predicted) * self.direction

    @cached_property
    def _elements(self) -> float:
        """How many share the error: in Gaussian noise, three times the participation ratio."""
        error = self.meter.error
        besides_one = 1 / float(_unit(error).pow(4).sum()) - 1
        return min(max(3 * besides_one, 1), int(error.count_nonzero()))

    @cached_property
    def _grain(self) -> float:
        """Two stored values agree no better than their spacing, here as a share of the error."""
        error = self.meter.error.flatten()
        return float(finite(self.meter.case.spacing)[error != 0].norm() / error.norm())

    @cached_property
    def _freedom(self) -> float:
        """Noise in n independent parts has 1/n of its energy along any one direction."""
        lanes, along = self.meter.lanes, _unit(self.meter.case.gauge.sampled(self.direction))
        projected = float((lanes @ along).square().sum())
        return float(lanes.square().sum()) / projected if projected else self.direction.numel()

    def _by_lanes(self, share: float) -> float:
        """The noise of the total, if that share of the error is noise of the lanes' shape."""
        allowed = float(self.meter.lanes.square().mean()) * self.direction.numel()
        energy = min(share**2 * self.meter.energy, _MAX_NOISE**2 * allowed)
        return self.direction.norm().item() * math.sqrt(energy / self._freedom)

    @cached_property
    def _by_slices(self) -> float:
        """The same, if each row, column or batch has one error, of the size that is seen."""
        rest = self._rest
        if rest.ndim < 2:
            return 0.0
        sums = [rest.movedim(dim, 0).flatten(1).sum(1) for dim in range(rest.ndim)]
        return max(each.norm().item() for each in (*sums, rest.sum(-1)))


def _is_unlikely(left: float, parts: float) -> bool:
    return left < 1 and math.pow(left, parts) < _MAX_CHANCE


def _unit(x: Tensor) -> Tensor:
    return finite(x / x.norm())
