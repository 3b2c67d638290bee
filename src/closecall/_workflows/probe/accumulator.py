"""The running sum: its width, its rounding, and what a block does to its products."""

from itertools import permutations

from .order import Order, TermRange
from .subject import Subject

# What M + t + M - 2M gives, in ulp of M, for t = 1, 3, -1 and -3 ulp with the signs of all four.
_ROUNDINGS = {
    (0, 4, 0, -4): "nearest",
    (2, 4, -2, -4): "nearest, ties away",
    (0, 2, 0, -2): "toward-zero",
    (0, 2, -2, -4): "down",
    (2, 4, 0, -2): "up",
}


def steps_of(subject: Subject, order: Order | None) -> list[int]:
    """Four positions that join the sum in different steps, if the order is known."""
    if order is None:
        return [subject.depth * quarter // 4 for quarter in range(4)]
    groups = order.groups
    return [group[0] for group in [groups[0], *groups[1 + (order.kind == "fused") :]][:4]]


def kept_bits(subject: Subject, span: TermRange, positions: list[int]) -> int | None:
    """The last p for which M + M 2^-p - M is right, in any order. None if it is for all."""
    larges = [span.small * 2.0**p for p in range(1, span.bits + 1)]
    orders = [each for each in permutations(positions) if each[0] < each[2]]
    found = subject.sums([{i: x, j: span.small, k: -x} for x in larges for i, j, k in orders])
    return next((n // len(orders) for n, each in enumerate(found) if each != span.small), None)


def rounding_of(subject: Subject, span: TermRange, positions: list[int], bits: int) -> str | None:
    """A carry pushes out the last bit. Every term lies on the sum's grid, so none is truncated."""
    ulp, large = span.small, span.small * 2.0**bits
    if len(positions) < 4 or 2 * large > span.large:
        return None
    experiments = [
        dict(
            zip(positions, (sign * x for x in (large, ulps * ulp, large, -2 * large)), strict=True)
        )
        for sign in (1, -1)
        for ulps in (1, 3)
    ]
    found = tuple(each / ulp for each in subject.sums(experiments))
    return next((name for due, name in _ROUNDINGS.items() if due == found), None)
