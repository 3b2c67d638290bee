"""Project an error on a fault, even far below the output's own rounding."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..._core.thresholds import explains
from ..._precision import Precision
from ..._program.tensors import finite, widen
from ..error_model.estimate import SamplingPlan
from ..measure.sampling import error_bounds
from .failure import FailedOutput

# Derived: Student's t with 32 degrees of freedom passes 5.5 twice in a million.
_SAMPLES, _SIGMAS = 32, 5.5
# Derived: noise in n independent parts comes within a share r of a given error by a chance of r^n
# at most, and one pass in 100,000 may be accused.
_MAX_CHANCE = 1e-5
# Calibrated: the samples are the noisiest correct kernel, give or take this factor.
_MAX_NOISE = 2.0
# Calibrated: an amplitude is what it seems within this many sigma, and this much more: a kernel's
# fault and its roundings do not quite add up.
_DOUBT_SIGMAS, _SLACK = 3.0, 0.05


@dataclass(frozen=True)
class _ProjectedNoise:
    """The samples' errors, as seen along one direction."""

    energy: float  # the sum of the squares, in all directions
    dof: float  # noise in n independent parts has 1/n of its energy along any one


class WhitenedResidual:
    """Weighs errors by sigma, and counts them from `origin`, a correct kernel's output."""

    def __init__(self, failure: FailedOutput, origin: Tensor) -> None:
        self.failure, self.origin = failure, origin
        self._actual = failure.stored(widen(failure.actual))  # a kernel may return a wider dtype
        self._weight = finite(1 / failure.bound.sigma) * self._actual.isfinite()
        self._stored = failure.stored(origin)
        self._samples: dict[Precision, Tensor] = {}
        self.error = self.weighted(self._actual - self._stored)
        self.energy = self.unexplained(origin)

    def weighted(self, difference: Tensor) -> Tensor:
        return finite(difference * self._weight)

    def shown_by(self, output: Tensor) -> Tensor:
        """What `error` would be, had the kernel worked out `output`."""
        return self.weighted(self.failure.stored(output) - self._stored)

    def unexplained(self, output: Tensor) -> float:
        """The sum of the squares of the kernel's distances from `output`, before its last rounding.

        That rounding adds the same variance to any value, and is taken off in each element.
        """
        whole = self.weighted(self._actual - output).square()
        rounding = self.weighted(self.failure.stored(output) - output).square()
        return max(float((whole - rounding).sum()), 0.0)

    def noise(self, contract: Precision, direction: Tensor) -> _ProjectedNoise:
        if contract not in self._samples:
            self._samples[contract] = self._thinned_samples(contract)
        samples, along = self._samples[contract], _unit(self.failure.bound.thinned(direction))
        total, projected = float(samples.square().sum()), float((samples @ along).square().sum())
        size = direction.numel()
        return _ProjectedNoise(
            total / samples.numel() * size, total / projected if projected else size
        )

    def _thinned_samples(self, contract: Precision) -> Tensor:
        config = replace(self.failure.config, contract=contract)
        (bound,) = error_bounds(self.failure.program, config, SamplingPlan(_SAMPLES))
        kept_errors, weight = bound.estimate.kept_errors, bound.thinned(self._weight)
        samples = finite(kept_errors * weight) if len(kept_errors) else weight[None] * 0
        if contract != self.failure.contract:
            return samples
        known = _unit(bound.thinned(self.weighted(self.origin - bound.exact)))
        # What the origin has is no longer noise.
        return samples - torch.outer(samples @ known, known)

    @cached_property
    def elements(self) -> float:
        """How many share the error: in Gaussian noise, three times the participation ratio."""
        besides_one = 1 / float(_unit(self.error).pow(4).sum()) - 1
        return min(max(3 * besides_one, 1), int(self.error.count_nonzero()))

    @cached_property
    def grain(self) -> float:
        """Two stored values agree no better than their spacing, here as a share of the error."""
        error = self.error.flatten()
        return float(finite(self.failure.spacing)[error != 0].norm() / error.norm())

    def factor_in(self, error: Tensor) -> float:
        """The share of the whole output that comes nearest to this error."""
        scale = self.weighted(self.origin)
        return float(finite((error * scale).sum() / scale.square().sum()))

    def without_factor(self, error: Tensor) -> Tensor:
        return error - self.factor_in(error) * self.weighted(self.origin)


@dataclass(frozen=True)
class MatchedFilter:
    """The error along the direction of the fault that would give `output`, in units of that."""

    residual: WhitenedResidual
    output: Tensor
    ignores_factor: bool = False  # any factor on the whole output

    @cached_property
    def direction(self) -> Tensor:
        return self._seen(self.residual.weighted(self.output - self.residual.origin))

    @cached_property
    def amplitude(self) -> float:
        """Near 1 if the kernel has the fault, and near 0 if it has not."""
        return self.amplitude_of(self.residual.error)

    def amplitude_of(self, error: Tensor) -> float:
        return float((error * self.direction).sum()) * self._per_unit

    @cached_property
    def unexplained_share(self) -> float:
        """The share of the error that the fault does not give."""
        return math.sqrt(self.residual.unexplained(self.output) / self.residual.energy)

    def could_be(self, amplitude: float) -> bool:
        if not self._per_unit:  # too small to change the stored output, and so to tell
            return True
        noise = max(
            self._by_samples(self.unexplained_share), self._by_slices, float(self._rest.norm())
        )
        return abs(self.amplitude - amplitude) <= _DOUBT_SIGMAS * noise * self._per_unit + _SLACK

    def is_beyond_luck(self) -> bool:
        """Of elements that each err by themselves. This needs no samples."""
        residual = self.residual
        if self._stands_out(float((residual.error * self.direction).norm())):
            return True
        return _is_unlikely(max(self.unexplained_share, residual.grain), residual.elements)

    def is_beyond_shared_noise(self) -> bool:
        """Such as that of a rounded statistic, which moves its whole row one way."""
        is_clear = self._stands_out(max(self._by_samples(1.0), self._by_slices))
        return is_clear or self._is_too_exact(self.unexplained_share, self._noise)

    def is_beyond_summation_bias(self) -> bool:
        """A kernel that is quiet otherwise may still have all the bias of its float32 sums."""
        residual = self.residual
        contract = replace(
            residual.failure.contract,
            intermediates="wide",
            matmul_operands=None,
            conv_operands=None,
        )
        noise = residual.noise(contract, self.direction)
        if self._stands_out(self._total(noise.energy, noise)):
            return True
        unscaled = residual.unexplained(residual.origin * (1 + residual.factor_in(residual.error)))
        share = math.sqrt(residual.energy / unscaled) if unscaled else math.inf
        return self._is_too_exact(max(self.unexplained_share, self._least_share) * share, noise)

    def _stands_out(self, noise: float) -> bool:
        return self.amplitude > _SIGMAS * noise * self._per_unit

    def _is_too_exact(self, unexplained_share: float, noise: _ProjectedNoise) -> bool:
        """For this noise to have given the fault's error by chance."""
        parts = min(noise.dof, self.residual.failure.fewest_values)
        return explains(unexplained_share) and _is_unlikely(
            max(unexplained_share, self._least_share), parts
        )

    @property
    def _least_share(self) -> float:
        return self.residual.grain / math.sqrt(self.residual.elements)

    def _seen(self, error: Tensor) -> Tensor:
        return self.residual.without_factor(error) if self.ignores_factor else error

    @cached_property
    def _predicted(self) -> Tensor:
        return self.residual.shown_by(self.output)

    @cached_property
    def _per_unit(self) -> float:
        unit = float((self._predicted * self.direction).sum())
        return 1 / unit if unit > 0 else 0.0

    @cached_property
    def _rest(self) -> Tensor:
        """Each element's part in the projection, beyond what the fault gives it."""
        return self._seen(self.residual.error - self.amplitude * self._predicted) * self.direction

    @cached_property
    def _noise(self) -> _ProjectedNoise:
        return self.residual.noise(self.residual.failure.contract, self.direction)

    def _total(self, energy: float, like: _ProjectedNoise) -> float:
        """The RMS projection of noise with this energy and that shape."""
        return float(self.direction.norm()) * math.sqrt(energy / like.dof)

    def _by_samples(self, share: float) -> float:
        """The RMS projection, if that share of the error is noise of the samples' shape."""
        most = _MAX_NOISE**2 * self._noise.energy
        return self._total(min(share**2 * self.residual.energy, most), self._noise)

    @cached_property
    def _by_slices(self) -> float:
        """The same, if each row, column or batch has one error, of the size that is seen."""
        rest = self._rest
        if rest.ndim < 2:
            return 0.0
        sums = [rest.movedim(dim, 0).flatten(1).sum(1) for dim in range(rest.ndim)]
        return max(float(each.norm()) for each in (*sums, rest.sum(-1)))


def _is_unlikely(unexplained_share: float, parts: float) -> bool:
    return unexplained_share < 1 and math.pow(unexplained_share, parts) < _MAX_CHANCE


def _unit(x: Tensor) -> Tensor:
    return finite(x / x.norm())
