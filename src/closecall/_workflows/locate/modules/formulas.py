"""Do the two modules compute the same thing? Their exact results tell, however blunt the dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...._analysis.equivalence import Equivalence
from ...._core.formats import FLOAT64, coarsest, format_of
from ...._core.tree import substitute
from ...._program.ir import Node, Program, Source, Value
from ...._program.queries import is_arithmetic
from ...._program.tensors import same_bits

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
    exact = Equivalence.of(programs, results, working)
    if exact.is_negligible or exact.gap <= exact.replay_error:
        return None
    if may_be_a_tie and _share_apart(exact) < _FEW:
        return None
    tables = list(map(_unshared, exact.programs, exact.programs[::-1]))
    if not exact.differ(tables, working, reads_floats):
        return None
    return Divergence(exact.share, *exact.first_divergence())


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


def _share_apart(exact: Equivalence) -> float:
    first, second = (each * 1.0 for each in exact.results)
    apart = int(((first - second).abs() > exact.replay_error).sum())
    return apart / max(int(second.count_nonzero()), 1)


def _unshared(program: Program, other: Program) -> list[Value]:
    """Tables and rearranged weights, which each side has rounded in its own way."""
    theirs = [leaf.data for leaf in other.leaves if leaf.data is not None]
    return [
        leaf
        for leaf in program.leaves
        if leaf.data is not None and not any(same_bits(leaf.data, each) for each in theirs)
    ]
