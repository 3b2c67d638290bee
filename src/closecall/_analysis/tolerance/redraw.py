"""The same program on other inputs like these, as another seed would give."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._core.errors import TraceError
from ..._program.ir import Program, Value
from ..._program.tensors import finite
from ..error_model.assignment import FormatAssignment
from ..error_model.estimate import SamplingPlan, estimate_errors_on
from ..measure.measurement import Profile, Profiler
from ..measure.sampling import FIRST_SAMPLES, AnalysisConfig

# Calibrated: fewer independent errors do not show the sizes and the cancellation that other seeds
# bring. An output may be large and have few: a running sum, or an inverse with its one condition
# number.
_INFORMATIVE_DOF = 256
# Budget: enough for a rough spread, at under twice the cost of the longest look at a small program.
_DRAWS = 6
# Budget: a node takes about a millisecond in eight samples, however small it is.
_MAX_NODES = 500
# Calibrated: inputs with a structure, such as orthogonal ones, give a noise that no draw comes this
# near.
_UNLIKE = 2.0

Profiles = list[list[Profile]]  # for each program, for each output


def other_draws(
    programs: Sequence[tuple[Program, AnalysisConfig]], first: Profiles, dof: float
) -> list[Profiles]:
    """Empty if one input says enough, if more would be slow, or if no like inputs can be made.

    `dof` is the least number of independent errors that any output holds.
    """
    if dof >= _INFORMATIVE_DOF or any(t.is_large or len(p.nodes) > _MAX_NODES for p, t in programs):
        return []
    inputs = {v: None for program, _ in programs for v in program.leaves if _can_be_drawn(v)}
    generator = torch.Generator().manual_seed(programs[0][1].seed)
    sources = {leaf: _like(leaf, generator) for leaf in inputs}
    assignments = [
        (FormatAssignment(program, config.contract), config.seed) for program, config in programs
    ]
    draws = []
    for _ in range(_DRAWS if inputs else 0):
        drawn = {v: draw().to(v.dtype).reshape(v.shape) for v, draw in sources.items()}
        try:
            draws.append([_profiles(drawn, *each) for each in assignments])
        except TraceError:  # a matrix had to be definite, say
            return []
    levels = [_level(draw) for draw in draws]
    is_alike = draws and min(levels) / _UNLIKE <= _level(first) <= max(levels) * _UNLIKE
    return draws if is_alike else []


def _can_be_drawn(leaf: Value) -> bool:
    return leaf.role == "input" and leaf.dtype.is_floating_point and leaf.size > 1


def _like(leaf: Value, generator: torch.Generator) -> Callable[[], Tensor]:
    """What draws as many values as the leaf has, and like them."""
    assert leaf.data is not None
    x, count = leaf.data.detach().cpu().double().flatten(), leaf.size
    if not x.isfinite().all() or x.round().equal(x):  # a mask, or counts
        return lambda: x[torch.randperm(count, generator=generator)]
    if x.min() < 0 < x.max():
        rms = x.square().mean().sqrt()
        return lambda: torch.randn(count, generator=generator) * rms
    ordered = torch.from_numpy(np.sort(x.numpy()))  # ten times as fast as torch's

    def between_neighbours() -> Tensor:
        """So that no value leaves the function's domain."""
        place = torch.rand(count, generator=generator) * (count - 1)
        return ordered[place.long()].lerp(ordered[place.ceil().long()], place.frac())

    return between_neighbours


def _profiles(drawn: dict[Value, Tensor], assignment: FormatAssignment, seed: int) -> list[Profile]:
    profilers = [Profiler(value.shape) for value in assignment.program.outputs]
    for profiler, estimate in zip(
        profilers,
        estimate_errors_on(drawn, assignment, SamplingPlan(FIRST_SAMPLES), seed),
        strict=True,
    ):
        profiler.add(estimate, ())
    return [profiler.profile() for profiler in profilers]


def _level(draw: Profiles) -> float:
    return math.hypot(*(float(finite(p.sigma).norm()) for profiles in draw for p in profiles))
