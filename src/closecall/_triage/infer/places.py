"""Where the errors lie, from their count and the two indices that PyTorch prints."""

from ..._core.finding import Finding, Ranges, Where
from .measures import Measures
from .relations import beyond_rounding

# Kernels work in tiles of a power of two, from a warp's half up.
_MIN_TILE = 16
# Two scattered indices share a part of 1/8 one time in 8, and the count must fit it as well.
_MAX_SHARE = 1 / 8
_MIN_ZEROS = 4  # one element may be tiny beside its expected value by cancellation


def tile(measures: Measures) -> Finding | None:
    message = measures.message
    first, second = message.worst_abs_at, message.worst_rel_at
    count, total = int(message.figures.get("mismatched", 0)), int(measures.total or 0)
    if not (first and second and 0 < count < total) or len(first) != len(second):
        return None
    # One index seen twice is no coincidence, and rounding can pick the row with the worst sum.
    if first == second or (measures.max_rel or 0) <= beyond_rounding(measures.format):
        return None
    for cause, fit in (("tail", _tail), ("block", _block), ("row", _row)):
        if ranges := fit(first, second, count, total):
            facts = {"pattern": cause, "indices": [list(first), list(second)], "count": count}
            return Finding("bug", cause, "log_tile", facts, where=Where(ranges=ranges))
    return None


Index = tuple[int, ...]


def _is_tile(count: int) -> bool:
    return count >= _MIN_TILE and count & (count - 1) == 0


def _tail(first: Index, second: Index, count: int, total: int) -> Ranges | None:
    """The elements that are left after the last whole tile."""
    start = total - count
    tile_size = start & -start
    is_left_over = tile_size >= max(_MIN_TILE, count + 1) and count > 2
    if len(first) == 1 and is_left_over and min(*first, *second) >= start and count <= start:
        return ((start, total - 1),)
    return None


def _block(first: Index, second: Index, count: int, total: int) -> Ranges | None:
    if not _is_tile(count) or count > _MAX_SHARE * total:
        return None
    shapes: list[Index] = [(count,)] if len(first) == 1 else []
    side = 1 << (count.bit_length() - 1) // 2
    if len(first) > 1 and side >= _MIN_TILE / 2 and first[-2] != second[-2]:
        shapes += [(side, count // side), (count // side, side)]
    for shape in shapes:
        sides = (1,) * (len(first) - len(shape)) + shape
        if all(a // n == b // n for a, b, n in zip(first, second, sides, strict=True)):
            return tuple(
                (a // n * n, a // n * n + n - 1) for a, n in zip(first, sides, strict=True)
            )
    return None


def _row(first: Index, second: Index, count: int, total: int) -> Ranges | None:
    is_one_row = len(first) > 1 and first[:-1] == second[:-1] and max(first[-1], second[-1]) < count
    if is_one_row and total % count == 0 and _MIN_TILE <= count <= _MAX_SHARE * total:
        return (*((each, each) for each in first[:-1]), (0, count - 1))
    return None


def zeros(measures: Measures) -> Finding | None:
    """A relative error of exactly 1 is a zero where a value belongs, and nothing is worse."""
    figures = measures.message.figures
    if figures.get("max_rel") != 1 or figures.get("mismatched", 0) < _MIN_ZEROS:
        return None
    format, largest = measures.format, measures.max_abs or 0.0
    if format and largest < format.tiny:
        return Finding("precision-loss", "flush-to-zero", "log_flushed", {"stored": format.name})
    # What was expected may be the residue of terms near 1 that cancel.
    is_residue = largest < beyond_rounding(format)
    return None if is_residue else Finding("bug", "zeros", "log_zeros")
