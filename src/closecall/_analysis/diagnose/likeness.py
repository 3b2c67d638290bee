"""Whether an error has the shape of rounding noise. Size alone cannot tell a bug from a loss."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..._program.tensors import finite
from ..measure.bound import spread

# Calibrated: noise is spread over the elements at least half as evenly as its model's.
_MIN_SPREAD_SHARE = 0.5
# Calibrated: slices of this many elements are about equally noisy. If each has only one error that
# its elements share, their spread is still 0.8.
_MIN_SLICE, _MIN_EVENNESS_SHARE = 16, 0.75
# Calibrated: how much more of the error than of its model may be a smooth function of the exact
# value.
_SMOOTHNESS_MARGIN, _CHANCE_SIGMAS = 0.3, 3.0
# Derived: Gaussian noise is under 2% of its RMS in 1.6% of n elements, give or take 0.125/sqrt(n).
_SPARED, _SPARED_SIGMA = 0.02, 0.125
# Calibrated: a loss at one step spares the elements that this step hardly bears on.
_SPARED_MARGIN = 0.2


def looks_like(z: Tensor, models: Tensor, exact: Tensor, may_be_smooth: bool = False) -> bool:
    """`z` is the error in sigma, and each row of `models` is an error that a hypothesis gives."""
    if spread(z) < _MIN_SPREAD_SHARE * min(map(spread, models)):
        return False
    values = finite(exact.flatten())
    if (at_risk := values != 0).any():  # as in a triangular factor, zeros survive any loss
        chance = _CHANCE_SIGMAS * _SPARED_SIGMA / math.sqrt(int(at_risk.sum()))
        if _spared(z[at_risk]) > max(map(_spared, models[:, at_risk])) + _SPARED_MARGIN + chance:
            return False
    if may_be_smooth:
        return True
    ordered, order = (values.abs() if values.is_complex() else values).sort()
    distinct = ordered[1:] != ordered[:-1]  # equal values round alike
    chance = _CHANCE_SIGMAS / math.sqrt(max(int(distinct.sum()), 1))
    allowed = max(_smoothness(model[order], distinct) for model in models[:8])
    return _smoothness(z[order], distinct) <= allowed + _SMOOTHNESS_MARGIN + chance


def is_as_even(z: Tensor, model: Tensor, shape: Sequence[int]) -> bool:
    """Whether the error is shared among the slices along each dimension as evenly as its model."""

    def evenness(errors: Tensor, dim: int) -> float:
        return spread(errors.reshape(shape).movedim(dim, 0).flatten(1).norm(dim=1))

    dims = [d for d, size in enumerate(shape) if len(z) >= _MIN_SLICE * size > _MIN_SLICE]
    return all(evenness(z, d) >= _MIN_EVENNESS_SHARE * evenness(model, d) for d in dims)


def _smoothness(ordered: Tensor, distinct: Tensor) -> float:
    """How often neighbours in value err in the same direction, beyond how often they do not."""
    signs = ordered.sgn()
    agreement = (signs[1:] * signs[:-1].conj()).real[distinct]
    return finite(agreement.sum() / agreement.count_nonzero()).item()


def _spared(z: Tensor) -> float:
    """The share of the elements that the error has left alone."""
    size = z.abs()
    return float((size <= _SPARED * size.square().mean().sqrt()).double().mean())


def spares_what_it_spoils(z: Tensor, replayed: Tensor, limit: float) -> bool:
    """Whether many elements are right which a replayed loss puts beyond the limit."""
    is_spoilt = replayed.abs() > limit
    count = int(is_spoilt.sum())
    spared = int((z.abs() <= _SPARED * replayed.abs())[is_spoilt].sum())
    return spared > count * _SPARED_MARGIN / 2 + _CHANCE_SIGMAS * _SPARED_SIGMA * math.sqrt(count)
