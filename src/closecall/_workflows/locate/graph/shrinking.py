"""From a part that fails to a smallest one, in rounds of one compile each."""

from collections.abc import Iterator
from itertools import combinations

from .assessing import Hearing
from .runner import SubgraphRunner
from .subgraph import Subgraph

# Most fusions join two or three ops. Up to _FEW steps, each such group is tried: about 20.
_FUSED, _FEW = 3, 8


def shrink(runner: SubgraphRunner, failed: Hearing, backward: bool) -> Hearing:
    for candidates in _rounds(failed.part):
        distinct = sorted(dict.fromkeys(candidates), key=len)
        if smaller := next((each for each in runner.hear(distinct, backward) if each.fails), None):
            is_least = len(failed.part) <= _FEW and len(smaller.part) <= _FUSED
            return smaller if is_least else shrink(runner, smaller, backward)
    return failed


def _rounds(part: Subgraph) -> Iterator[list[Subgraph]]:
    steps, size = part.steps, len(part)
    if size > _FEW:
        half = (size + 1) // 2
        yield _pieces([Subgraph(steps[at : at + half]) for at in (0, size // 4, size - half)])
    else:
        sizes = range(1, min(_FUSED + 1, size))
        groups = (Subgraph(group) for count in sizes for group in combinations(steps, count))
        yield [group for group in groups if len(group.pieces()) == 1]
    if size > _FUSED + 1:
        # As in delta debugging: leave out one slice at a time, and then finer slices.
        for width in dict.fromkeys(-(-size // slices) for slices in (4, 16)):
            yield _pieces([part.without(steps[at : at + width]) for at in range(0, size, width)])


def _pieces(parts: list[Subgraph]) -> list[Subgraph]:
    return [piece for part in parts for piece in part.pieces()]
