"""The order of a sum.

Among small terms put a huge one, and its negative. Every small term that meets either before the
two cancel is lost, so the result counts the terms that are added later (Xie and others, 2025,
arXiv 2411.00442). With the huge one first, that gives the groups in which the rest join it.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ..._core.formats import Format
from .subject import Subject

# Budget: terms from 2^-40 to 2^40 show the width of any accumulator up to 70 bits.
_MAX_EXPONENT = 40
# Budget: with more orders than this in one result, experiments on one of them would take too long.
_MAX_ORDERS = 8


@dataclass(frozen=True)
class TermRange:
    """The smallest power of two that survives as a term, and the largest that cancels."""

    small: float
    large: float

    @classmethod
    def of(cls, subject: Subject, format: Format) -> "TermRange | None":
        ways = 1 if subject.op == "sum" else 2
        top = min(_MAX_EXPONENT, ways * (math.frexp(format.largest)[1] - 1))
        bottom = max(-_MAX_EXPONENT, ways * (format.min_exponent - format.fraction_bits))
        smalls, larges = (
            [2.0**e for e in range(0, end, s)] for end, s in ((bottom - 1, -1), (top + 1, 1))
        )
        alone = subject.sums([{0: x} for x in smalls])
        cancelled = subject.sums([{0: x, subject.depth - 1: -x} for x in larges])
        kept = [x for x, found in zip(smalls, alone, strict=True) if found == x]
        finite = [x for x, found in zip(larges, cancelled, strict=True) if found == 0]
        return cls(min(kept), max(finite)) if kept and finite else None

    def within(self, bits: int) -> "TermRange":
        return replace(self, large=min(self.large, self.small * 2.0**bits))

    @property
    def bits(self) -> int:
        return round(math.log2(self.large / self.small))


@dataclass(frozen=True)
class Order:
    # "sequential", "fused" or "pairwise" for blocks in sequence; "interleaved", or "irregular"
    kind: str
    groups: list[list[int]]  # the first term's position, and those that join it in each step
    block: int | None = None
    run: int | None = None  # terms after which a new sum is begun
    lanes: int | None = None
    is_reversed: bool = False


def with_one_order(subject: Subject, span: TermRange) -> Subject:
    """Only the results that share the commonest order. Tiles at an edge may have another."""
    places = (1, 2, 5, subject.depth // 2 + 3, subject.depth - 1)
    counts = [_later(subject, span, [(0, at)] * len(subject.slots), 1) for at in places]
    answers = list(map(str, zip(*counts, strict=True)))
    common, count = Counter(answers).most_common(1)[0]
    slots = (slot for slot, each in zip(subject.slots, answers, strict=True) if each == common)
    return replace(subject, slots=tuple(slots)) if count * _MAX_ORDERS >= len(answers) else subject


def find_order(subject: Subject, span: TermRange) -> Order | None:
    positions = list(range(subject.depth))
    for order in (positions, positions[::-1]):
        for sign in (1, -1):  # in one of them, a directed rounding leaves the huge term alone
            groups = _groups(subject, span, order, sign)
            if groups and len(groups) > 3:
                found = _described(groups)
                if found.kind == "fused" and not _is_fused(subject, span, order, sign, found):
                    found = Order("irregular", groups)
                groups = [[order[at] for at in group] for group in groups]
                return replace(found, groups=groups, is_reversed=order is not positions)
    return None


def _later(
    subject: Subject, span: TermRange, pairs: list[tuple[int, int]], sign: int
) -> list[float]:
    huge = sign * span.large
    found = subject.sums([{i: huge, j: -huge} for i, j in pairs], sign * span.small)
    return [sign * each / span.small for each in found]


def _groups(
    subject: Subject, span: TermRange, order: list[int], sign: int
) -> list[list[int]] | None:
    counts = _later(subject, span, [(order[0], other) for other in order[1:]], sign)
    if not all(0 <= count <= len(order) - 2 and count.is_integer() for count in counts):
        return None
    levels = sorted(set(counts), reverse=True)
    groups = [[at for at, count in enumerate(counts, 1) if count == level] for level in levels]
    # What is left must be the later groups; and the rest of its own, if that is added exactly.
    left = [len(order) - 1 - joined for joined in accumulate(map(len, groups))]
    steps = zip(levels, left, groups, strict=True)
    is_tree = all(level in (later, later + len(group) - 1) for level, later, group in steps)
    return [[0], *groups] if is_tree else None


def _is_fused(subject: Subject, span: TermRange, order: list[int], sign: int, found: Order) -> bool:
    """In a block that is added at once, no two terms meet before the others do."""
    last = len(found.groups[1])
    pairs = [(order[i], order[j]) for i, j in ((0, 1), (1, 2), (last - 1, last))]
    return len(set(_later(subject, span, pairs, sign))) == 1


def _described(groups: list[list[int]]) -> Order:
    joined, sizes = [at for group in groups for at in group], [len(group) for group in groups[1:]]
    if joined != sorted(joined):
        stride = groups[1][0]
        is_strided = sizes[0] == 1 and stride > 1
        return (
            Order("interleaved", groups, 1, lanes=stride)
            if is_strided
            else Order("irregular", groups)
        )
    reach = list(accumulate(sizes, initial=1))
    if sizes[0] > 1:
        kind, block = "fused", sizes[0] + 1
    else:
        block = next((a for a, b in pairwise(sizes) if a == b), len(joined))
        kind = "sequential" if block == 1 else "pairwise"
        if any(size != terms for size, terms in zip(sizes, reach, strict=False) if terms < block):
            return Order("irregular", groups)
    run = next((terms for size, terms in zip(sizes, reach, strict=False) if size > block), None)
    return Order(kind, groups, block, run)
