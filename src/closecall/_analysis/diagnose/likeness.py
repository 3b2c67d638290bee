"""Size cannot tell a bug from lost precision, so the error must also have the right shape."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..error_model.noise import finite
from ..measure.bound import spread

# Noise is spread over the elements at least half as evenly as its model's.
_MIN_SPREAD_SHARE = 0.5
# Slices of this many elements are about equally noisy. If each has only one error that its
# elements share, their spread is still 0.8.
_MIN_SLICE, _MIN_EVENNESS_SHARE = 16, 0.75
# How much more of the error than of its model may be a smooth function of the exact value.
_SMOOTHNESS_MARGIN, _CHANCE_SIGMAS = 0.3, 3.0


def looks_like(z: Tensor, models: Tensor, exact: Tensor) -> bool:
    """`z` is the error in sigma, and each row of `models` is an error that a hypothesis gives."""
    if spread(z) < _MIN_SPREAD_SHARE * min(map(spread, models)):
        return False
    values = finite(exact.flatten())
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
    return finite(agreement.sum() / torch.count_nonzero(agreement)).item()
