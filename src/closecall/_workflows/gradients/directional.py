"""A fixed number of random directions, however many inputs there are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from ..._analysis.error_model.noise import finite
from ..._core.formats import FLOAT32, FLOAT64
from .culprit import bisect
from .probes import Probe, Prober, Projection
from .space import Space, norm, part_of

# Tensors are moved apart, so that a large gradient cannot drown a small one; but no more than
# this many groups of them, so that a deep model costs no more runs than a shallow one.
_MAX_GROUPS = 4
# A mismatch is believed once one of so many fresh directions repeats it.
_RETRIES = 3
# Two exact replays agree to about 1e-10, which is under this share of a float32 bound. More than
# that is either a rounded constant, or one wrong entry that thousands of right ones dilute.
_REPLAYED_EXCESS = 1e-2
# A check that would not see a gradient off by half means nothing.
BLUNT_RESOLUTION = 0.5
# Unless that gradient is a zero: doubling the inputs would move the result by less than this.
_NEGLIGIBLE = 1e-10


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
        return abs(projection.analytic) <= min(
            negligible, projection.error_bound / BLUNT_RESOLUTION
        )


def _groups(inputs: Space) -> list[range]:
    spans = [span for span in inputs.spans if span]
    count = min(len(spans), _MAX_GROUPS)
    starts = [spans[len(spans) * index // count].start for index in range(count)]
    return [range(*pair) for pair in pairwise([*starts, inputs.size])]


def _probes(prober: Prober, span: range, done: list[Probe]) -> Iterator[Callable[[], Probe]]:
    """Each is made only once the one before it is in `done`."""
    yield partial(_probe, prober, span, False)
    first = done[-1]
    yield partial(_probe, prober, span, True)
    if prober.is_analytic_replayed and first.worst.limit_ratio > _REPLAYED_EXCESS:
        yield partial(_probe, prober, _worst_element(prober, first), False)
    if prober.is_analytic_replayed or prober.analytic_error < FLOAT32.eps:  # sharp enough as it is
        return
    if not first.worst.analytic:  # with no claim to go uphill by, try a shift and a stretch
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
    """Along a claimed gradient, the slope of a lone output cannot be small by chance."""
    draws, order = prober.draws, prober.order
    analytic = finite(prober.analytic_derivative(prober.x, draws.signed(order.outputs.size)))
    return analytic.sign() + draws.signs(len(analytic)) * (analytic == 0)
