"""Any other op, as a backward-stable algorithm: nearly right for nearly the given inputs."""

import math

from torch import Tensor

from ...._program import ops
from ...._program.schemas import is_pointwise
from ...._program.tensors import finite, is_float
from ..noise import rounding, unit
from .elementwise import LIBRARY_ULPS
from .matmul import operand_format
from .registry import OpContext, RoundingError, RoundingRule

# Calibrated: iterative algorithms take two or three sweeps a value, each with rotations from both
# sides.
_SWEEPS = 6
# Calibrated: special functions take a few elementary ones: CUDA lists 4 to 11 ulp as their worst
# errors.
_SPECIAL_ULPS = 2 * LIBRARY_ULPS
# Derived: the RMS error of n roundings at the size of the result is about 0.4 sqrt(n) u.
_PER_ROOT_STEP = 0.4
# Derived: an input that is shifted and scaled before use takes about four roundings of 0.29 ulp.
_MIXING_ULPS = 0.6


def _rms(x: Tensor, dims: int) -> Tensor:
    squares = finite(x.abs()).square()
    return (squares.mean(tuple(range(-min(dims, x.ndim), 0)), True) if x.ndim else squares).sqrt()


def _backward_error(x: Tensor, op: OpContext) -> Tensor:
    if is_pointwise(op.node.op):  # worked out in registers, after reducing its argument
        sigma = rounding(x, op.arithmetic, _SPECIAL_ULPS)
    else:  # each input meets others of a typical size, as a coordinate meets its offset
        sigma = rounding(x.abs().hypot(_rms(x, x.ndim)), op.inside, _MIXING_ULPS)
    # Whole numbers are often counts, labels or orders, which no kernel rounds.
    return sigma * (x != x.real.round())


def backward_stable(op: OpContext) -> RoundingError:
    y = op.result
    floats = {index: x for index, x in op.float_inputs.items() if x.numel()}
    inputs = {index: _backward_error(x, op) for index, x in floats.items()}
    if not is_float(y):
        return RoundingError(inputs=inputs)
    if is_pointwise(op.node.op):
        return RoundingError(rounding(y, op.arithmetic, _SPECIAL_ULPS), inputs=inputs)
    is_linear_algebra = op.node.name in ops.LINEAR_ALGEBRA
    steps = max((_steps(x, y) for x in floats.values()), default=1)
    steps *= _SWEEPS if op.node.name in ops.ITERATIVE else 1
    if is_resampling := op.node.name in ops.RESAMPLING:
        # A coordinate is off in proportion to its size, not its root; and it is rounded thrice.
        steps = 3 * steps**2
    growth = (1 + _PER_ROOT_STEP * math.sqrt(steps)) * unit(op.accumulator)
    if is_linear_algebra:
        cut = operand_format(op.node, op.contract, op.arithmetic)
        inputs = {
            index: (_rms(x, 2) * growth).expand_as(x).hypot(rounding(x, cut or op.inside))
            for index, x in floats.items()
        }
    spread = _rms(y, 2 if is_linear_algebra else y.ndim)
    if is_resampling:  # that error moves the result by the difference of two neighbours
        spread = spread.maximum(math.sqrt(2) * _rms(op.inputs[0], op.inputs[0].ndim))
    return RoundingError(finite(y.abs()).hypot(spread) * growth, inputs=inputs)


def _steps(x: Tensor, y: Tensor) -> float:
    """How many roundings may reach one result: a pass along a dimension, or all its share."""
    return max(x.numel() / y.numel(), *x.shape[-2:], 1)


FALLBACK = RoundingRule(backward_stable, discontinuous=True, is_fallback=True)
