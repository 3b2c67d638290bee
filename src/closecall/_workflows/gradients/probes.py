"""Set an analytic derivative beside a numerical one, along one direction at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from ..._analysis.error_model.noise import binade
from ..._core.errors import InputError, TraceError
from ..._core.formats import FLOAT32, FLOAT64, Format
from ..._core.thresholds import LOW_RESOLUTION
from ..._program.tensors import finite, norm, rms
from .differences import Curve, NoiseTable, Slope, measure_noise, slope, span_for
from .orders import DerivativeOrder
from .space import RandomDirections, ShapeChanged, VectorSpace, bisect, part_of

# Calibrated: each output's error bound is about four sigma, or an estimate of its truncation. Added
# in squares under random signs, twice that holds either.
_RANDOM_MARGIN, _ALIGNED_MARGIN = 2.0, 1.5
# Derived: a measured sigma has five degrees of freedom, and passes six times itself once in 500.
_ANALYTIC_SIGMAS = 6.0
# Calibrated: a slope this many error bounds from zero has a known sign.
_KNOWN_SIGN = 2.0
# Derived: plain central differences keep two thirds of the digits.
_SHARP_POWER = 2 / 3
# Calibrated: outputs that are this much sharper than the rest get a projection of their own. But
# those under the rounding of the largest are often saturated, and right to no digit.
_FAR_SMALLER, _SMALLEST_SEEN = 1e6, FLOAT64.eps
# Budget: tensors are moved apart, so that a large gradient cannot drown a small one; but no more
# than this many groups of them, so that a deep model costs no more runs than a shallow one.
_MAX_GROUPS = 4
# Calibrated: a mismatch is believed once one of so many fresh directions repeats it.
_RETRIES = 3
# Calibrated: two exact replays agree to about 1e-10, which is under this share of a float32 bound.
# More than that is either a rounded constant, or one wrong entry that thousands of right ones
# dilute.
_REPLAYED_LIMIT_RATIO = 1e-2
# Calibrated: unless that gradient is a zero: doubling the inputs would move the result by less than
# this.
_NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Projection:
    """One number, `weights @ J @ direction`, both ways."""

    analytic: float
    numerical: float
    error_bound: float
    weights: Tensor = field(repr=False)

    @property
    def limit_ratio(self) -> float:
        gap = abs(self.analytic - self.numerical)
        return gap / self.error_bound if self.error_bound else math.inf if gap else 0.0


@dataclass(frozen=True)
class Probe:
    span: range  # of the inputs that it moves
    direction: Tensor
    noise: NoiseTable
    slope: Slope
    projections: list[Projection]

    @property
    def worst(self) -> Projection:
        return max(self.projections, key=lambda projection: projection.limit_ratio)


@dataclass(frozen=True)
class Prober:
    order: DerivativeOrder
    x: Tensor
    directions: RandomDirections
    values: Callable[[Tensor], Tensor]  # the function itself, or its exact replay
    value_format: Format
    analytic_derivative: Callable[[Tensor, Tensor], Tensor]  # at a point, for a seed
    analytic_error: float  # the share by which each element of a right derivative may be off
    analytic_sigma: Tensor | None = None  # and its measured noise, if that proved to be more
    is_analytic_replayed: bool = False
    least_sigma: Tensor | None = None  # rounding of the values that a noise table misses

    @cached_property
    def _values_here(self) -> Tensor:
        return self.values(self.x)

    @cached_property
    def centre(self) -> Tensor:
        return finite(self._values_here)

    def scale(self, is_relative: bool) -> Tensor:
        """A power of two for each input: its own size, or at least that of its tensor."""
        size, typical = finite(self.x).abs(), self.order.inputs.typical(self.x)
        size = torch.where(size > 0, size, typical) if is_relative else size.maximum(typical)
        return binade(torch.where(size > 0, size, 1.0)) * self.x.isfinite()

    def direction(self, span: range, is_relative: bool, signs: Tensor | None = None) -> Tensor:
        count = len(self.x)
        signs = self.directions.signs(count) if signs is None else signs
        whole = self.directions.sizes(count) * signs * self.scale(is_relative)
        return only(self.order.inputs.rounded(whole), span)

    def path(self, direction: Tensor) -> Curve:
        """NaN where the function cannot be had, and 0 where it keeps an infinity, as masks do."""
        here = self._values_here
        is_masked = here.isinf() if not here.sum().isfinite() else None

        def at(step: float) -> Tensor:
            try:
                y = self.values(torch.add(self.x, direction, alpha=step))
            except (InputError, ShapeChanged, TraceError):
                return torch.full_like(here, math.nan)
            return y if is_masked is None else y.masked_fill(is_masked & (y == here), 0)

        return at

    def slope(self, direction: Tensor, noise: NoiseTable) -> Slope:
        def under(sigma: Tensor) -> Slope:
            stored = self.order.outputs.format
            return slope(self.path(direction), self.centre, sigma, self.value_format, stored)

        if self.least_sigma is None:
            return under(noise.safe_sigma)
        found = under(noise.safe_sigma.maximum(self.least_sigma))
        if not found.is_kinked.any():
            return found
        # More noise takes longer steps, and from afar any sharp bend looks like a kink.
        return replace(found, is_kinked=found.is_kinked & under(noise.safe_sigma).is_kinked)

    def slope_within(self, probe: Probe, span: range) -> tuple[Tensor, Slope]:
        """A probe's direction with only these inputs moving, and the slope along that."""
        direction = only(probe.direction, span)
        return direction, self.slope(direction, probe.noise)

    def limit_ratio_within(
        self, probe: Probe, span: range, analytic: Tensor | None = None
    ) -> float:
        """How much of a probe's worst mismatch these inputs show on their own."""
        return self.read(
            *self.slope_within(probe, span), probe.worst.weights, analytic=analytic
        ).limit_ratio

    def probe(self, span: range, direction: Tensor) -> Probe:
        noise = measure_noise(self.path(direction), span_for(self.value_format))
        found = self.slope(direction, noise)
        projections = [self.read(direction, found, self._weights(found, self._usual_error(found)))]
        known = found.value.abs() > _KNOWN_SIGN * found.error
        if known.any() and len(known) > 1:  # added with one sign, a wrong factor cannot hide
            aligned = projections[0].weights.abs() * found.value.sign() * known
            projections.append(self.read(direction, found, aligned, is_aligned=True))
        moving = found.error[found.value != 0]
        least = max(float(moving.min()) if len(moving) else math.inf, FLOAT64.tiny)
        if least * _FAR_SMALLER < (usual := self._usual_error(found)) < math.inf:
            small = self._weights(found, max(least * _ANALYTIC_SIGMAS, usual * _SMALLEST_SEEN))
            projections.append(self.read(direction, found, small))
        return Probe(span, direction, noise, found, projections)

    def _usual_error(self, found: Slope) -> float:
        """A large output loses no weight for its size, although most others may be nearly zero."""
        moving = found.error[~found.is_still & found.error.isfinite()]
        typical = _ANALYTIC_SIGMAS * float(moving.median()) if len(moving) else math.inf
        size = max(rms(found.value), rms(self.centre))
        return max(typical, float(self.value_format.eps**_SHARP_POWER) * size)

    def _weights(self, found: Slope, error: float) -> Tensor:
        """Random, and smaller for outputs with more than this error, which would drown the rest."""
        trust = (error / found.error).nan_to_num(0.0, 1.0).clamp_max(1)
        is_usable = self._values_here.isfinite() & ~found.is_steep
        return self.order.outputs.rounded(self.directions.signed(len(trust)) * trust * is_usable)

    def read(
        self,
        direction: Tensor,
        found: Slope,
        weights: Tensor,
        is_aligned: bool = False,
        analytic: Tensor | None = None,
    ) -> Projection:
        """`analytic` is the derivative for these weights or this direction, if that is at hand."""
        seed, other = (weights, direction) if self.order.is_reverse else (direction, weights)
        analytic = finite(self.analytic_derivative(self.x, seed) if analytic is None else analytic)
        projected = float(analytic @ other)
        sizes = analytic.abs() + self.order.derivatives.typical(analytic)
        error_bound = self.analytic_error * (norm(sizes * other) + abs(projected))
        # Far under the rounding of the result, saturated steps leave neither side any digits.
        error_bound += FLOAT64.eps * norm(weights * self.centre)
        if self.analytic_sigma is not None:
            error_bound += _ANALYTIC_SIGMAS * norm(self.analytic_sigma * other)
        errors = finite(weights * found.error).abs()
        if is_aligned:
            error_bound += _ALIGNED_MARGIN * float(errors.sum())
        else:  # an output that never moved is rarely one whose slope was lost in rounding
            hidden = float(errors.masked_fill(~found.is_still, 0).max())
            error_bound += _RANDOM_MARGIN * (norm(errors[~found.is_still]) + hidden)
        return Projection(projected, float(weights @ found.value), error_bound, weights)


def only(vector: Tensor, span: range) -> Tensor:
    masked = torch.zeros_like(vector)
    part_of(masked, span).copy_(part_of(vector, span))
    return masked


@dataclass(frozen=True)
class DirectionalProbes:
    prober: Prober
    probes: list[Probe]
    mismatch: Probe | None

    @classmethod
    def of(cls, prober: Prober) -> "DirectionalProbes":
        probes: list[Probe] = []
        for span in _groups(prober.order.inputs):
            for make in _probes(prober, span, probes):
                probes.append(probe := make())
                if probe.worst.limit_ratio > 1 and any(
                    make().worst.limit_ratio > 1 for _ in range(_RETRIES)
                ):
                    return cls(prober, probes, probe)
        return cls(prober, probes, None)

    @cached_property
    def kinked(self) -> Probe | None:
        """Noise can mimic a kink once, but not twice in the same output."""
        for probe in (each for each in self.probes if each.slope.is_kinked.any()):
            again = (_probe(self.prober, probe.span, False) for _ in range(_RETRIES))
            if any((each.slope.is_kinked & probe.slope.is_kinked).any() for each in again):
                return probe
        return None

    @property
    def is_at_edge(self) -> bool:
        """Whether even the shortest steps leave the domain."""
        return any(probe.slope.error.isinf().any() for probe in self.probes)

    def resolutions(self) -> dict[range, float]:
        """For each group of inputs whose derivative is not zero, the least share that shows."""
        found: dict[range, list[float]] = {}
        groups = _groups(self.prober.order.inputs)
        for probe in (each for each in self.probes if each.span in groups):
            shares = [
                r.error_bound / abs(r.analytic) for r in probe.projections if not self._is_zero(r)
            ]
            found.setdefault(probe.span, []).extend(shares)
        return {span: min(shares) for span, shares in found.items() if shares}

    def _is_zero(self, projection: Projection) -> bool:
        is_sharp = self.prober.value_format is FLOAT64
        negligible = _NEGLIGIBLE * norm(self.prober.centre) if is_sharp else 0.0
        return abs(projection.analytic) <= min(negligible, projection.error_bound / LOW_RESOLUTION)


def _groups(inputs: VectorSpace) -> list[range]:
    spans = [span for span in inputs.spans if span]
    count = min(len(spans), _MAX_GROUPS)
    starts = [spans[len(spans) * index // count].start for index in range(count)]
    return [range(*pair) for pair in pairwise([*starts, inputs.size])]


def _probes(prober: Prober, span: range, done: list[Probe]) -> Iterator[Callable[[], Probe]]:
    """Each is made only once the one before it is in `done`."""
    yield partial(_probe, prober, span, False)
    first = done[-1]
    yield partial(_probe, prober, span, True)
    if prober.is_analytic_replayed and first.worst.limit_ratio > _REPLAYED_LIMIT_RATIO:
        yield partial(_probe, prober, _worst_element(prober, first), False)
    if prober.is_analytic_replayed or prober.analytic_error < FLOAT32.eps:  # sharp enough as it is
        return
    if not first.worst.analytic:  # with no gradient to go uphill by, try a shift and a stretch
        for signs in (torch.ones_like(prober.x), finite(prober.x).sign()):
            yield partial(_probe, prober, span, True, signs)
    for suspect in _suspects(prober, first):
        yield partial(_probe, prober, suspect, False)


def _worst_element(prober: Prober, probe: Probe) -> range:
    limit_ratio = partial(prober.limit_ratio_within, probe)
    at = bisect(probe.span, lambda *halves: max(halves, key=limit_ratio))
    return range(at, at + 1)


def _suspects(prober: Prober, probe: Probe) -> Iterator[range]:
    """If each element or row of the output depends on the same of an input, faults show there."""
    order, weights, found = prober.order, probe.projections[0].weights, probe.slope
    if not order.is_reverse:
        return
    analytic = finite(prober.analytic_derivative(prober.x, weights)) * probe.direction
    for spec, span in zip(order.inputs.specs, order.inputs.spans, strict=True):
        if spec.size == order.outputs.size > 1 and span.start in probe.span:
            gaps = part_of(analytic, span) - weights * found.value
            errors = finite(weights * found.error).abs()
            for width in {spec.parts, spec.shape[-1] * spec.parts} - {spec.size}:
                z = gaps.view(-1, width).sum(1).abs() / errors.view(-1, width).norm(dim=1)
                row = int(finite(z).argmax())
                if z.nan_to_num(0.0).median() < 1 < z[row]:
                    yield span[row * width : (row + 1) * width]


def _probe(prober: Prober, span: range, is_relative: bool, signs: Tensor | None = None) -> Probe:
    if signs is None and is_relative and prober.order.is_reverse:
        signs = _uphill(prober)
    return prober.probe(span, prober.direction(span, is_relative, signs))


def _uphill(prober: Prober) -> Tensor:
    """Along the analytic gradient, the slope of a lone output cannot be small by chance."""
    directions, order = prober.directions, prober.order
    analytic = finite(prober.analytic_derivative(prober.x, directions.signed(order.outputs.size)))
    return analytic.sign() + directions.signs(len(analytic)) * (analytic == 0)
