"""A fixed number of random directions, however many inputs there are."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from .._rounding.noise import finite
from .probes import Probe, Prober
from .space import Space

# Tensors are moved apart, so that a large gradient cannot drown a small one; but no more than
# this many groups of them, so that a deep model costs no more runs than a shallow one.
_MAX_GROUPS = 4
# A mismatch is believed once one of so many fresh directions repeats it.
_RETRIES = 3


@dataclass(frozen=True)
class Survey:
    prober: Prober
    probes: list[Probe]
    mismatch: Probe | None

    @classmethod
    def of(cls, prober: Prober) -> "Survey":
        probes = []
        for span in _groups(prober.level.inputs):
            for is_relative in (False, True):
                probes.append(_probe(prober, span, is_relative))
                if probes[-1].worst.excess <= 1:
                    continue
                retries = (_probe(prober, span, is_relative) for _ in range(_RETRIES))
                if any(retry.worst.excess > 1 for retry in retries):
                    return cls(prober, probes, probes[-1])
        return cls(prober, probes, None)

    @property
    def kinked(self) -> Probe | None:
        return next((probe for probe in self.probes if probe.slope.is_kinked.any()), None)

    @property
    def is_at_edge(self) -> bool:
        """Whether even the shortest steps leave the domain."""
        return any(probe.slope.error.isinf().any() for probe in self.probes)

    def resolutions(self) -> dict[range, float]:
        """For each group of inputs whose derivative is not zero, the least share that shows."""
        found: dict[range, list[float]] = {}
        for probe in self.probes:
            shares = [r.bar / abs(r.analytic) for r in probe.readings if r.analytic]
            found.setdefault(probe.span, []).extend(shares)
        return {span: min(shares) for span, shares in found.items() if shares}


def _groups(inputs: Space) -> list[range]:
    spans = [span for span in inputs.spans if span]
    count = min(len(spans), _MAX_GROUPS)
    starts = [spans[len(spans) * index // count].start for index in range(count)]
    return [range(*pair) for pair in pairwise([*starts, inputs.size])]


def _probe(prober: Prober, span: range, is_relative: bool) -> Probe:
    signs = _uphill(prober) if is_relative and prober.level.is_reverse else None
    return prober.probe(span, prober.direction(span, is_relative, signs))


def _uphill(prober: Prober) -> Tensor:
    """Along a claimed gradient, the slope of a lone output cannot be small by chance."""
    draws, level = prober.draws, prober.level
    claim = finite(prober.claims(prober.x, draws.signed(level.outputs.size)))
    return claim.sign() + draws.signs(len(claim)) * (claim == 0)
