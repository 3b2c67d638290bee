"""Random numbers that only one side has, and that would make any two runs differ."""

from ..._program.ir import RandomDraw
from ..._program.queries import is_arithmetic, values_of
from .sides import Side

_MASKS = ("bernoulli", "native_dropout", "rrelu_with_noise")


def is_mask(draw: RandomDraw) -> bool:
    return draw.source.op.removesuffix("_") in _MASKS


def unshared_draw(first: Side, second: Side) -> RandomDraw | None:
    """One side's input that the other ignores is no such thing: that is a forgotten term."""
    draws = [[leaf.draw for leaf in side.private if leaf.draw] for side in (first, second)]
    if all(draws):  # two layers that were each initialised afresh, say
        return draws[1][-1]
    for own, side, other in zip(draws, (first, second), (second, first), strict=True):
        start = _start_of_work(side, other)
        for draw in own:
            if is_mask(draw) or (draw.moment > start and not draw.source.is_declared):
                return draw
    return None


def _start_of_work(side: Side, other: Side) -> float:
    """When this side first computed something of its own from the inputs that both have."""
    shared = values_of(other.program)
    reached = set(shared)
    for node in side.program.nodes:
        if shared.isdisjoint(node.results) and not reached.isdisjoint(node.inputs):
            if is_arithmetic(node):
                return node.serial
            reached.update(node.results)
    return float("inf")
