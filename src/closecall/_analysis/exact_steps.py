"""Every step of two programs in float64, and which values of one the other has too."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.formats import Format
from .._core.thresholds import is_clearly_larger
from .._program import ops
from .._program.execute import Results, evaluate, run_exact
from .._program.ir import Node, Program, Value, is_arithmetic
from .._program.tensors import distance, widen
from .tables import HUGE, Fixed, as_real, from_data, tables_alike

# Calibrated: two values count as equal if they agree this much more closely than the results do.
_CLOSER, _CLOSENESS_RANGE = 1e-3, (1e-13, 1e-7)
# Derived: among n values, one lies within this / n of a wrong element about 1 time in 100.
_CHANCE = 0.01

_PLACES = ops.PUTS | ops.REDUCING_SCATTERS | ops.GIVES_INDICES


class _Digest(NamedTuple):
    """Two random projections of a tensor, so that it need not be kept."""

    projections: tuple[float, float]
    norm: float


class ExactSteps:
    """One run of a lowered program."""

    def __init__(self, program: Program, fixed: Fixed) -> None:
        self.program, self.fixed = program, fixed
        self.data = from_data(program)
        self.computed: dict[Value, Tensor] = {}  # the results of arithmetic on data
        self.digests = {
            leaf: _digest(fixed[leaf] if leaf in fixed else widen(leaf.data))
            for leaf in program.leaves
            if leaf.data is not None
        }
        self.result = _run(program, fixed, self)

    def note(self, node: Node, value: Value, result: Tensor) -> None:
        self.digests[value] = _digest(result)
        if value.is_float and value in self.data and makes_values(node):
            self.computed[value] = result

    def result_with(self, value: Value, other: Tensor) -> Tensor:
        """With `other` for the start of a computed value, or for all of it."""
        mended = self.computed[value].clone()
        start_of(mended, other).copy_(other.squeeze())
        return _run(self.program, {**self.fixed, value: mended})

    @cached_property
    def by_shape(self) -> dict[tuple[int, ...], list[Value]]:
        found: dict[tuple[int, ...], list[Value]] = {}
        for value in self.digests:
            found.setdefault(squeezed(value.shape), []).append(value)
        return found

    @cached_property
    def _elements(self) -> Tensor:
        parts = [as_real(each).flatten() for each in self.computed.values()]
        every = torch.cat([torch.zeros(1, dtype=torch.float64), *parts])
        return torch.from_numpy(np.sort(every[every.isfinite()].numpy()))

    def equals(self, own: Value, other: "ExactSteps", theirs: Value, share: float) -> bool:
        """Element by element. `share` is how far apart the two programs' results are."""
        first, second = self.digests[own], other.digests[theirs]
        reach = _closeness(share) * second.norm
        is_close = math.dist(first.projections, second.projections) <= reach
        return is_close and squeezed(own.shape) == squeezed(theirs.shape)

    def has_elements(self, tensor: Tensor, share: float) -> bool:
        """Whether each is the result of some step here: in any layout, fused or in parts."""
        known, wanted = self._elements, as_real(tensor).flatten()
        wanted = wanted[wanted.abs() < HUGE]
        closeness = _closeness(min(share, _CHANCE / _CLOSER / len(known)))
        reach = closeness * (wanted.abs() + wanted.abs().median())
        above = torch.searchsorted(known, wanted - reach).clamp(max=len(known) - 1)
        return bool(((known[above] - wanted).abs() <= reach).all())


def exact_steps(programs: Sequence[Program], working: Format, gap: float) -> list[ExactSteps]:
    """With tables that are rounded alike, unless that changes the `gap` between the results."""
    if fixed := tables_alike(programs, working):
        sides = list(map(ExactSteps, programs, fixed))
        left = distance(sides[0].result, sides[1].result)
        if not (is_clearly_larger(left, gap) or is_clearly_larger(gap, left)):
            return sides
    return [ExactSteps(each, {}) for each in programs]


def makes_values(node: Node) -> bool:
    """Whether it computes, and does not just move, scatter or sort."""
    return is_arithmetic(node) and node.name not in _PLACES


def start_of(tensor: Tensor, like: Tensor) -> Tensor:
    """The part that is in use, of one that is padded to the length of a cache."""
    return tensor.squeeze()[tuple(map(slice, squeezed(like.shape)))]


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _closeness(share: float) -> float:
    return min(max(_CLOSER * share, _CLOSENESS_RANGE[0]), _CLOSENESS_RANGE[1])


def _run(program: Program, fixed: Fixed, steps: ExactSteps | None = None) -> Tensor:
    def step(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results:
        results = run_exact(node, args, kwargs)
        for index, value in enumerate(node.outputs[: len(results)]):
            if value is not None:
                results[index] = fixed.get(value, results[index])
                if steps:
                    steps.note(node, value, results[index])
        return results

    return evaluate(program, step, fixed)[0]


def _digest(tensor: Tensor) -> _Digest:
    matrix = torch.atleast_1d(as_real(tensor).squeeze())
    if not matrix.numel():
        return _Digest((0.0, 0.0), 0.0)
    matrix = matrix.reshape(-1, matrix.shape[-1])
    if not (norm := float(matrix.norm())) < HUGE:
        matrix = matrix.where(matrix.abs() < HUGE, math.pi * matrix.nan_to_num(0.5).sign())
        norm = float(matrix.norm())
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(n, 2, generator=generator).double() for n in matrix.shape)
    first, second = (left * (matrix @ right)).sum(0).tolist()
    return _Digest((first, second), norm)
