"""Do the two modules compute the same thing? Their exact results tell, however blunt the dtype."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...._analysis.equivalence import (
    equivalence_tolerance,
    exact_result,
    first_divergence,
    typed_digits,
)
from ...._analysis.error_model.noise import finite
from ...._analysis.error_model.rules import is_primitive
from ...._analysis.validity import distance
from ...._core.formats import FLOAT64, coarsest, format_of
from ...._program.ir import Node, Program, Source, Value, substitute
from ...._program.lower import lower
from ...._program.queries import is_arithmetic
from ...._program.settings import replaying
from ..disk_store import same_bits

# As for the two sides of a test: a difference under this share of the error that was seen is
# not worth a verdict, and the exact replay's own rounding is far below that of the models.
_NEGLIGIBLE, _REPLAY_MARGIN = 1 / 64, 16
# Two ways to settle a tie differ in a few elements, and two formulas in most.
_FEW = 1 / 4


@dataclass(frozen=True)
class Divergence:
    gap: float  # between the exact results, as a share of their norm
    actual: Source | None
    reference: Source | None


def compare_formulas(
    programs: tuple[Program, Program], results: tuple[Tensor, Tensor], doubts: tuple[bool, bool]
) -> Divergence | None:
    """`doubts`: whether floats were read as Python numbers, and whether a tie may explain it."""
    reads_floats, may_be_a_tie = doubts
    if any(each.has("opaque") or each.has("random") for each in programs):
        return None
    working = coarsest(FLOAT64, *(format_of(v.dtype) for p in programs for v in _given(p)))
    with replaying():
        lowered = [lower(each, is_primitive) for each in programs]
        exact = [exact_result(each) * 1.0 for each in lowered]
        gap, size = distance(*exact), float(finite(exact[1]).norm())
        seen = distance(*results)
        error = max(distance(results[1], exact[1]) / working.eps, size)
        floor = _REPLAY_MARGIN * FLOAT64.eps * error
        if gap <= floor or gap < _NEGLIGIBLE * min(seen, size or seen):
            return None
        if may_be_a_tie and _share_apart(exact, floor) < _FEW:
            return None
        constants = working if reads_floats else typed_digits(working)
        for own, other, result in zip(lowered, lowered[::-1], exact, strict=True):
            floor += equivalence_tolerance(own, result, _unshared(own, other), constants)
        if gap <= floor:
            return None
        share = gap / size if size else math.inf
        return Divergence(share, *first_divergence(lowered[0], lowered[1], share))


def other_settings(actual: Program, reference: Program) -> list[tuple[Node, Node]]:
    """If both run the same ops, the pairs of those that differ in a constant or a flag."""
    sides = [list(filter(is_arithmetic, each.nodes)) for each in (actual, reference)]
    first, second = ([(n.op, [v.shape for v in n.inputs]) for n in side] for side in sides)
    if first != second:
        return []
    return [(a, b) for a, b in zip(*sides, strict=True) if _settings(a) != _settings(b)]


def _settings(node: Node) -> str:
    return repr(substitute((node.args, node.kwargs), Value | torch.device, lambda _: None))


def _given(program: Program) -> list[Value]:
    return [*program.outputs, *(leaf for leaf in program.leaves if leaf.role == "input")]


def _share_apart(exact: list[Tensor], floor: float) -> float:
    apart = int(((exact[0] - exact[1]).abs() > floor).sum())
    return apart / max(int(exact[1].count_nonzero()), 1)


def _unshared(program: Program, other: Program) -> list[Value]:
    """Tables and rearranged weights, which each side has rounded in its own way."""
    theirs = [leaf.data for leaf in other.leaves if leaf.data is not None]
    return [
        leaf
        for leaf in program.leaves
        if leaf.data is not None and not any(same_bits(leaf.data, each) for each in theirs)
    ]
