"""Look with more lanes only while the answer is in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..._core.formats import Format
from ..._precision import Precision
from ..._program.ir import Program
from ..error_model.estimate import Effort, envelopes
from .bound import Gauge, Score, spread
from .kinks import has_corner

FIRST_LANES = 8
# Under this many elements read and written, eight lanes take some tens of milliseconds.
_SMALL_WORK = 2**22
# Beyond this, 32 lanes and their scouts would take minutes.
_HUGE_WORK = 2**31
# Sigma from eight lanes is under a quarter of the truth once in 10,000, before pooling.
_BEYOND_DOUBT = 4.0
# A small program has many such chances and costs little, so it gets a wider margin.
_BEYOND_DOUBT_IF_SMALL = 32.0
# In a float64 lane, half of all draws of noise round away. In 8 lanes all may, but not in 32.
_FEW_FLOAT64_ULPS = 1e-14
# One lane is enough only if the pooled sigma fits it as it would fit Gaussian noise (0.8).
_MIN_SPREAD = 0.6
# Where a ReLU has flattened more than nine elements in ten, the rest may not show their noise.
_MIN_NOISY_SHARE = 0.1


@dataclass(frozen=True)
class Terms:
    """What stays the same while one result is judged."""

    contract: Precision
    formats: Sequence[Format | None]  # of each output
    total: int  # elements in all the outputs
    seed: int
    is_large: bool

    @classmethod
    def of(
        cls, program: Program, contract: Precision, formats: Sequence[Format | None], seed: int
    ) -> "Terms":
        total = sum(value.size for value in program.outputs)
        return cls(contract, formats, total, seed, program.work > _SMALL_WORK)


@dataclass(frozen=True)
class Reading:
    gauges: list[Gauge]
    scores: list[Score]
    lanes: int

    @property
    def excess(self) -> float:
        return max(score.excess for score in self.scores)


def gauges(program: Program, terms: Terms, effort: Effort) -> list[Gauge]:
    found = envelopes(program, terms.contract, effort, terms.seed)
    return [Gauge(each, f, terms.total) for each, f in zip(found, terms.formats, strict=True)]


def read(program: Program, actual: list[Tensor], terms: Terms, has_failed: bool = False) -> Reading:
    """`has_failed` says that another chunk has settled the kind, and only a map is wanted."""

    def attempt(effort: Effort) -> Reading:
        found = gauges(program, terms, effort)
        return Reading(found, list(map(Gauge.score, found, actual)), effort.lanes)

    def is_beyond_doubt(reading: Reading) -> bool:
        return _is_beyond_doubt(reading, terms, has_corner(program))

    if terms.is_large:
        reading = attempt(Effort(1, thorough=False, errs_wide=has_failed))
        is_clear = reading.excess <= 1 or (has_failed and is_beyond_doubt(reading))
        if is_clear and all(map(_fits_its_lane, reading.gauges)):
            return reading
    reading = attempt(Effort(FIRST_LANES))
    if reading.excess <= 1 or is_beyond_doubt(reading):
        return reading
    scouts = has_corner(program) or any(gauge.envelope.can_jump for gauge in reading.gauges)
    if has_failed and not scouts:
        return reading
    return attempt(Effort(32 if program.work < _HUGE_WORK else 8, scouts=scouts))


def _is_beyond_doubt(reading: Reading, terms: Terms, is_cornered: bool) -> bool:
    margin = _BEYOND_DOUBT if terms.is_large else _BEYOND_DOUBT_IF_SMALL
    pairs = zip(reading.gauges, reading.scores, strict=True)
    return any(
        score.excess > margin
        and not gauge.envelope.can_jump
        and (not is_cornered or _is_far_as_a_whole(gauge, score, margin))
        and score.squared_error > _FEW_FLOAT64_ULPS**2 * gauge.squared_norm
        for gauge, score in pairs
    )


def _is_far_as_a_whole(gauge: Gauge, score: Score, margin: float) -> bool:
    """What rounds a corner is infinitely many sigma off, but no further than its neighbours."""
    sigma = gauge.envelope.sigma
    has_neighbours = int(sigma.count_nonzero()) >= _MIN_NOISY_SHARE * sigma.numel()
    return has_neighbours and score.squared_error > (margin * float(gauge.sigma.norm())) ** 2


def _fits_its_lane(gauge: Gauge) -> bool:
    samples = gauge.envelope.samples
    if not len(samples):
        return True
    sigma = gauge.sampled(gauge.envelope.sigma)
    is_noisy = sigma > 1e-140  # pooling leaves a trace where the lane had no error at all
    z = samples[0][is_noisy] / sigma[is_noisy]
    return gauge.envelope.unsettled is None and (not len(z) or spread(z) >= _MIN_SPREAD)
