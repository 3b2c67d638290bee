"""Let a huge program be cut into chunks although every chunk needs a statistic of all its data.

The weight gradient of a norm is a sum down each column, of terms that need the norm of each row.
Those norms are few. So they are worked out first, row by row, and then stand in the program as
given values with a known noise.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..._core.formats import FLOAT32, FORMATS, Format, coarsest, finest
from ..._program import primitives
from ..._program.chunks import bottlenecks, chunks
from ..._program.ir import Program, Value, call
from ..._program.lower import rewrite
from ..._program.tensors import finite
from ..error_model.assignment import FormatAssignment
from ..error_model.estimate import SamplingPlan
from ..error_model.noise import unit
from .bound import ErrorBound
from .sampling import FIRST_SAMPLES, AnalysisConfig, error_bounds

# Budget: below this, the eight samples of a whole program take some seconds and a few GB. They are
# then worth it, since a fault in the steps that would be cut off can still be named.
_HUGE_WORK = 2**28


def without_bottlenecks(program: Program, config: AnalysisConfig) -> Program:
    if program.work < _HUGE_WORK or not (values := bottlenecks(program)):
        return program
    assignment = FormatAssignment(program, config.contract)
    stand_ins = {value: _stand_in(value, assignment, config) for value in values}
    moved = {value: each for value, each in stand_ins.items() if each is not None}
    return rewrite(program, moved=moved) if moved else program


def _stand_in(value: Value, assignment: FormatAssignment, config: AnalysisConfig) -> Value | None:
    format = assignment.stored(value)
    own = replace(config, formats=[format])
    exact, sigma = (torch.empty(value.shape, dtype=torch.float64) for _ in range(2))
    shortfall, bias = 1.0, 0.0
    for number, chunk in enumerate(chunks(Program([value]))):
        (bound,) = error_bounds(chunk.program, own, SamplingPlan(1, thorough=False))
        if not number:  # one thorough look shows what the quick ones leave out
            (thorough,) = error_bounds(chunk.program, own, SamplingPlan(FIRST_SAMPLES))
            shortfall = max(1.0, float(finite(thorough.sigma.norm() / bound.sigma.norm())))
            bias = _shared_error(thorough)
        if bound.estimate.can_jump or bound.estimate.maybe_nonfinite is not None:
            return None
        exact[chunk.windows[0]], sigma[chunk.windows[0]] = bound.exact, bound.sigma * shortfall
    noisy = _noisy(value, exact, sigma, format, config, assignment.is_from_data(value))
    one = torch.ones((), dtype=torch.float64)
    factor = _noisy(value, one, one * bias, finest(format, FLOAT32), config, False)
    assert value.node is not None
    return call(torch.ops.aten.mul.Tensor, (noisy, factor), noisy, value.node.source)


def _shared_error(bound: ErrorBound) -> float:
    """The relative error that all elements have in common, which no later sum averages out."""
    if not len(kept := bound.estimate.kept_errors):
        return 0.0
    return math.sqrt(float(finite(kept / bound.thinned(bound.exact)).mean(1).square().mean()))


def _noisy(
    like: Value, exact: Tensor, sigma: Tensor, format: Format, config: AnalysisConfig, is_data: bool
) -> Value:
    assert like.node is not None
    dtype, shape = getattr(torch, format.name), tuple(exact.shape)
    given = Value(shape, dtype, data=exact, role="input" if is_data else "constant")
    size = Value(shape, torch.float64, data=sigma, role="constant")
    accumulator = coarsest(finest(format, FLOAT32), FORMATS.get(config.contract.accumulator or ""))
    return call(
        primitives.inject_error, (given, size, 1 / unit(accumulator)), given, like.node.source
    )
