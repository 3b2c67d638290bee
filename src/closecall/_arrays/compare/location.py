"""Find the place that the wrong elements share. Rounding does not pick a place.

Two tests keep out the random tail of an error that is everywhere. The wrong elements must
stand well clear of the worst of the others. And naming the region must shorten the description
of which elements are wrong: a saving of b bits arises by chance at most once in 2^b times.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ..._core.finding import Finding, Ranges, Where
from ..convert import Array
from .difference import Difference
from .masks import MaskSummary, first_true

Span = tuple[int, int]

# Calibrated: the k largest of a diffuse error and the next k differ by a factor of about 1.1 if it
# is Gaussian, and of 3 even if its tail is as heavy as 1/x (the medians' ranks are k/2 and 3k/2).
_CONTRAST, _FIRM_CONTRAST = 3.5, 10.0
# Calibrated: the last row of a 3 x 4 matrix, which saves 6 bits, should be named.
_MIN_BITS = 5.0
# Derived: 2^-20 is one chance in a million.
_FIRM_BITS = 20.0
# Calibrated: one wrong element in ten may lie elsewhere, barely over the limit.
_MAX_OUTSIDE_SHARE = 0.1
# Calibrated: a region must be a fair description, and leave enough outside it to show that the
# rest is right.
_MIN_DENSITY, _MAX_SHARE = 0.1, 0.75
# Calibrated: elements with no common place are isolated faults only while they are this rare.
_MAX_ISOLATED_SHARE = 0.01
# Calibrated: one wrong element is firm evidence only among this many that could have been.
_FIRM_AT_RISK = 16
# Calibrated: a span is extended to a boundary if its ends could look right by this high a chance.
_PLAUSIBLE = 1e-3
# Calibrated: whatever the chance, this share of a run may look right at its ends: 8 of 128.
_SLACK = 1 / 16
# Calibrated: the narrowest vector that hardware loads. Narrower spans are often aligned by luck.
_MIN_BLOCK = 4
# Derived: both ends of a span fall on multiples of 16 by accident once in 16^2 = 256 times.
_MIN_BLOCKS_WIDTH = 16
# Calibrated: three indices are evenly spaced by accident too often.
_MIN_PROGRESSION = 4
# Budget: as many indices as a report lists.
_MAX_LISTED = 6


@dataclass(frozen=True)
class _Region:
    covers: Callable[[Difference], Array]  # a mask of its elements; it may need broadcasting
    volume: int
    ranges: Ranges
    bits: float  # that it takes to name this region among those of its family
    cause: str
    message_id: str
    facts: dict[str, Any]
    is_scattered: bool = False


def locate(difference: Difference, scattered_contrast: float = _FIRM_CONTRAST) -> Finding | None:
    """A bug confined to an element, a block, a tail, rows or columns. None if it is diffuse.

    Rows in no order are firm only if they stand `scattered_contrast` times above the others.
    """
    if not difference.shape or not difference.wrong.any():
        return None
    at_risk = _at_risk(difference)
    # Elements that are barely over the limit may be noise, so the search is also made without them.
    wrong, clear = difference.wrong_summaries()
    has_marginal = 0 < clear.count < wrong.count
    best, most = None, _MIN_BITS
    for summary in (wrong, clear) if has_marginal else (wrong,):
        for region in _regions(summary) if summary.count > 1 else ():
            if (saved := _bits_saved(difference, region, at_risk)) > most:
                best, most = region, saved
    if best and (contrast := _contrast(difference, best.covers(difference), at_risk)) >= _CONTRAST:
        firm = most >= _FIRM_BITS and contrast >= (
            scattered_contrast if best.is_scattered else _FIRM_CONTRAST
        )
        where = Where(ranges=best.ranges)
        return Finding("bug", best.cause, best.message_id, best.facts, firm, where)
    # With no region to vouch for them, the elements must be clear of the limit itself.
    return _isolated(difference, clear, at_risk) if clear.count else None


def _at_risk(difference: Difference) -> Array:
    """The elements that could have gone wrong in the same way.

    Zeros and plain copies survive any loss of precision. Counted as right, they would make
    a loss in all the rest look like a region.
    """
    wrong = difference.wrong
    at_risk = np.ones(wrong.shape, bool)
    if difference.format is None:
        return at_risk
    for trait in (difference.expected != 0, np.broadcast_to(difference.sigma > 0, wrong.shape)):
        if trait[wrong].all():
            at_risk &= trait
    return at_risk & np.isfinite(difference.expected) | wrong


def _is_nearly_all(inside: int, total: int) -> bool:
    return total - inside <= max(1, _MAX_OUTSIDE_SHARE * inside)


def _bits_saved(difference: Difference, region: _Region, at_risk: Array) -> float:
    """By naming the region before listing the wrong elements."""
    mask = region.covers(difference)
    wrong, inside = difference.count(difference.wrong), difference.count(difference.wrong & mask)
    total, size = difference.count(at_risk), difference.count_within(at_risk, mask, region.volume)
    is_fair = inside >= _MIN_DENSITY * size and size <= _MAX_SHARE * total
    if not is_fair or not _is_nearly_all(inside, wrong):
        return 0.0
    listed = _log_choose(size, inside) + _log_choose(total - size, wrong - inside)
    return _log_choose(total, wrong) - listed - region.bits


def _contrast(difference: Difference, mask: Array, at_risk: Array) -> float:
    """The median z of the wrong elements inside, over that of as many of the worst outside."""
    inside, outside = mask & difference.wrong, at_risk & ~mask
    wrong, others = difference.count(inside), difference.count(outside)
    if not wrong or not others:
        return 0.0
    background = difference.largest_z(outside, min(wrong, others) // 2)
    # An error within one sigma is no smaller for having been lucky.
    return difference.largest_z(inside, (wrong - 1) // 2) / max(background, 1.0)


def _isolated(difference: Difference, clear: MaskSummary, at_risk: Array) -> Finding | None:
    total = difference.count(at_risk)
    is_rare = clear.count <= max(1, _MAX_ISOLATED_SHARE * total) and clear.count < total
    if not is_rare or not _is_nearly_all(clear.count, difference.count(difference.wrong)):
        return None
    contrast = _contrast(difference, difference.clearly_wrong, at_risk)
    if contrast < _CONTRAST:
        return None
    firm = contrast >= _FIRM_CONTRAST and total >= _FIRM_AT_RISK
    indices = np.transpose(np.unravel_index(clear.earliest, clear.shape)).tolist()
    facts = {"amount": clear.count, "indices": indices}
    return Finding("bug", "element", "wrong_elements", facts, firm, Where(ranges=clear.ranges))


# The simple regions that could hold the wrong elements


def _log_choose(total: int, chosen: int) -> float:
    """The bits that it takes to pick `chosen` of `total`."""
    nats = math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
    return nats / math.log(2)


def _regions(wrong: MaskSummary) -> Iterator[_Region]:
    """Regions that hold every wrong element. The plainest description comes first."""
    if sum(length > 1 for length in wrong.shape) > 1:
        yield _box(wrong)
        yield from (_slices(wrong, axis, hit) for axis, hit in wrong.slices.items())
        if wrong.rows is not None:
            yield _rows(wrong, wrong.rows)
    yield _run(wrong)
    stride = wrong.stride if wrong.count >= _MIN_PROGRESSION else None
    # A stride that divides the row picks whole columns, which are the plainer account.
    if stride and (len(wrong.shape) == 1 or wrong.shape[-1] % stride):
        yield _progression(wrong, stride)


def _progression(wrong: MaskSummary, stride: int) -> _Region:
    """Evenly spaced elements in row-major order."""
    first, last, length = wrong.earliest[0], wrong.last, math.prod(wrong.shape)

    def covers(difference: Difference) -> Array:
        on_step: Array = (difference.positions - first) % stride == 0
        return _between(difference.positions, (first, last)) & on_step

    facts = {"first": first, "last": last, "stride": stride, "flat": len(wrong.shape) > 1}
    bits = _span_bits(length) + math.log2(length)
    return _Region(covers, wrong.count, wrong.ranges, bits, "element", "wrong_stride", facts)


def _run(wrong: MaskSummary) -> _Region:
    """Elements that are next to each other in row-major order."""
    first, last, length = wrong.earliest[0], wrong.last, math.prod(wrong.shape)
    width = last - first + 1
    margin = max(_lucky_run(1 - wrong.count / width), int(width * _SLACK))
    span = _extend((first, last), length, margin)
    ranges: list[Span] = []
    for axis, ends in enumerate(np.unravel_index(span, wrong.shape)):
        wraps = any(low != high for low, high in ranges)
        ranges.append((0, wrong.shape[axis] - 1) if wraps else (int(ends[0]), int(ends[1])))
    return _Region(
        lambda difference: _between(difference.positions, span),
        _volume([span]),
        tuple(ranges),
        _span_bits(length),
        "tail" if span[1] == length - 1 else "block",
        "wrong_run",
        _span_facts(span, length) | {"flat": len(wrong.shape) > 1},
    )


def _box(wrong: MaskSummary) -> _Region:
    """A span along each axis."""
    shape, volume = wrong.shape, _volume(wrong.ranges)
    miss = 1 - wrong.count / volume
    spans = tuple(
        _extend(span, length, _lucky_run(miss ** (volume // _volume([span]))))
        for span, length in zip(wrong.ranges, shape, strict=True)
    )
    cut = [axis for axis, span in enumerate(spans) if span != (0, shape[axis] - 1)]
    bits = sum(_span_bits(shape[axis]) for axis in cut)

    def covers(difference: Difference) -> Array:
        return reduce(np.logical_and, map(_between, difference.index, spans))

    if len(cut) == 1:
        (axis,) = cut
        (first, last), length = spans[axis], shape[axis]
        cause = "tail" if first < last == length - 1 else _row_or_column(axis, len(shape))
        facts = _span_facts(spans[axis], length) | {"axis": axis, "ndim": len(shape)}
        return _Region(covers, _volume(spans), spans, bits, cause, "wrong_band", facts)
    facts = {
        "spans": [list(span) if axis in cut else None for axis, span in enumerate(spans)],
        "aligned": all(_is_block(spans[axis]) or len(set(spans[axis])) == 1 for axis in cut),
    }
    cause = "block" if len(shape) - 1 in cut else "row"
    return _Region(covers, _volume(spans), spans, bits, cause, "wrong_box", facts)


def _slices(wrong: MaskSummary, axis: int, hit: Array) -> _Region:
    """Any choice of indices along one axis."""
    shape, count = wrong.shape, int(np.count_nonzero(hit))
    indices = first_true(hit, _MAX_LISTED)
    step = indices[1] - indices[0] if count >= _MIN_PROGRESSION else 1
    is_even = step > 1 and np.count_nonzero(hit[indices[0] :: step][:count]) == count
    facts = {"axis": axis, "ndim": len(shape), "amount": count, "indices": indices}
    ranges = [(0, length - 1) for length in shape]
    ranges[axis] = wrong.ranges[axis]
    return _Region(
        lambda difference: hit[difference.index[axis]],
        count * math.prod(shape) // shape[axis],
        tuple(ranges),
        _choice_bits(shape[axis], count),
        _row_or_column(axis, len(shape)),
        "wrong_slices",
        facts | {"stride": step if is_even else None},
        is_scattered=not is_even,
    )


def _rows(wrong: MaskSummary, hit: Array) -> _Region:
    """Any choice of whole rows, where a row takes several indices to name."""
    count = int(np.count_nonzero(hit))
    indices = np.transpose(np.unravel_index(first_true(hit, _MAX_LISTED // 2), hit.shape))
    return _Region(
        lambda difference: hit[difference.index[:-1]],
        count * wrong.shape[-1],
        (*wrong.ranges[:-1], (0, wrong.shape[-1] - 1)),
        _choice_bits(hit.size, count),
        "row",
        "wrong_rows",
        {"amount": count, "indices": indices.tolist()},
        is_scattered=True,
    )


def _between(indices: Array, span: Span) -> Array:
    return (indices >= span[0]) & (indices <= span[1])


def _volume(spans: Iterable[Span]) -> int:
    return math.prod(last - first + 1 for first, last in spans)


def _row_or_column(axis: int, ndim: int) -> str:
    return "column" if axis == ndim - 1 else "row"


def _span_bits(length: int) -> float:
    return math.log2(length * (length + 1) / 2)


def _choice_bits(length: int, chosen: int) -> float:
    """How many, then which. The extra bit lets a plain span win a tie."""
    return math.log2(length) + _log_choose(length, chosen) + 1


def _lucky_run(miss: float) -> int:
    """How many positions in a row may look right by chance, if each does with chance `miss`."""
    return int(math.log(_PLAUSIBLE) / math.log(miss)) if 0 < miss < 1 else 0


def _extend(span: Span, length: int, margin: int) -> Span:
    """The whole axis, an aligned block or the tail, if it is at most `spare` longer."""
    first, last = span
    width = 1 << (first ^ last).bit_length()  # of the smallest aligned block that holds both
    start = first // width * width
    blocks = [(start, min(start + width, length) - 1)] if width >= _MIN_BLOCK else []
    for wider in ((0, length - 1), *blocks, (first, length - 1)):
        if (first - wider[0]) + (wider[1] - last) <= margin:
            return wider
    return span


def _is_block(span: Span) -> bool:
    width = span[1] - span[0] + 1
    return width >= _MIN_BLOCK and width.bit_count() == 1 and span[0] % width == 0


def _span_facts(span: Span, length: int) -> dict[str, Any]:
    """`block` is the width of the aligned blocks that the span fills, or that a tail follows."""
    first, last = span
    if _is_block(span):
        block = last - first + 1
    elif last == length - 1:
        narrowest = max(_MIN_BLOCK, 1 << (length - first).bit_length())  # to leave this much over
        block = narrowest if first % narrowest == 0 else 0
    else:
        common = math.gcd(first, last + 1, 1 << length.bit_length())
        block = common if common >= _MIN_BLOCKS_WIDTH else 0
    return {"first": first, "last": last, "length": length, "block": block or None}
