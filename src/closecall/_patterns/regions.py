"""The simple regions that could hold a set of wrong elements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays.convert import Array
from .measures import along, bounds

Span = tuple[int, int]

# A span is stretched to a boundary if its ends could look right by a chance as high as this.
_PLAUSIBLE = 1e-3
# Whatever the chance, this share of a run may look right at its ends: 8 of a block of 128.
_SLACK = 1 / 16
# The narrowest vector that hardware loads; below it, every other span is aligned by accident.
_MIN_BLOCK = 4
# Both ends of a span fall on multiples of 16 by accident once in 256 times.
_MIN_BLOCKS_WIDTH = 16
# Three indices are evenly spaced by accident too often.
_MIN_PROGRESSION = 4
_MAX_LISTED = 6


@dataclass(frozen=True)
class Region:
    mask: Array
    bits: float  # that it takes to name this region among those of its family
    cause: str
    topic: str
    facts: dict[str, Any]


def log_choose(total: int, chosen: int) -> float:
    """The bits that it takes to pick `chosen` of `total`."""
    nats = math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
    return nats / math.log(2)


def regions(marked: Array) -> Iterator[Region]:
    """Regions that hold every marked element. The plainest description comes first."""
    if sum(length > 1 for length in marked.shape) > 1:
        yield _box(marked)
        yield from (_slices(marked, axis) for axis in range(marked.ndim))
        if marked.ndim > 2:
            yield _rows(marked)
    yield _run(marked)
    positions = np.flatnonzero(marked)
    stride = _stride(positions)
    # A stride that divides the row picks whole columns, which are the plainer account.
    if stride and (marked.ndim == 1 or marked.shape[-1] % stride):
        facts = {"first": int(positions[0]), "last": int(positions[-1]), "stride": stride}
        bits = _span_bits(marked.size) + math.log2(marked.size)
        yield Region(marked, bits, "element", "wrong_stride", facts | {"flat": marked.ndim > 1})


def _run(marked: Array) -> Region:
    """Elements that are next to each other in row-major order."""
    positions, length = np.flatnonzero(marked), marked.size
    first, last = int(positions[0]), int(positions[-1])
    width = last - first + 1
    spare = max(_spare(1 - len(positions) / width), int(width * _SLACK))
    first, last = _stretch((first, last), length, spare)
    mask = np.zeros(length, bool)
    mask[first : last + 1] = True
    facts = _span_facts((first, last), length) | {"flat": marked.ndim > 1}
    cause = "tail" if last == length - 1 else "block"
    return Region(mask.reshape(marked.shape), _span_bits(length), cause, "wrong_run", facts)


def _box(marked: Array) -> Region:
    """A span along each axis."""
    tight = bounds(marked) or ()
    volume = math.prod(last - first + 1 for first, last in tight)
    miss = 1 - np.count_nonzero(marked) / volume
    spans = [
        _stretch(span, length, _spare(miss ** (volume // (span[1] - span[0] + 1))))
        for span, length in zip(tight, marked.shape, strict=True)
    ]
    mask = np.zeros(marked.shape, bool)
    mask[tuple(slice(first, last + 1) for first, last in spans)] = True
    cut = [axis for axis, span in enumerate(spans) if span != (0, marked.shape[axis] - 1)]
    bits = sum(_span_bits(marked.shape[axis]) for axis in cut)
    if len(cut) == 1:
        (axis,) = cut
        (first, last), length = spans[axis], marked.shape[axis]
        cause = "tail" if first < last == length - 1 else _line(axis, marked.ndim)
        facts = _span_facts(spans[axis], length) | {"axis": axis, "ndim": marked.ndim}
        return Region(mask, bits, cause, "wrong_band", facts)
    facts = {
        "spans": [list(span) if axis in cut else None for axis, span in enumerate(spans)],
        "aligned": all(_is_block(spans[axis]) or len(set(spans[axis])) == 1 for axis in cut),
    }
    return Region(mask, bits, "block" if marked.ndim - 1 in cut else "row", "wrong_box", facts)


def _slices(marked: Array, axis: int) -> Region:
    """Any choice of indices along one axis."""
    hit, length = along(marked, axis), marked.shape[axis]
    indices = np.flatnonzero(hit)
    shape = [length if each == axis else 1 for each in range(marked.ndim)]
    facts = {
        "axis": axis,
        "ndim": marked.ndim,
        "amount": len(indices),
        "indices": indices[:_MAX_LISTED].tolist(),
        "stride": _stride(indices),
    }
    bits = _choice_bits(length, len(indices))
    mask = np.broadcast_to(hit.reshape(shape), marked.shape)
    return Region(mask, bits, _line(axis, marked.ndim), "wrong_slices", facts)


def _rows(marked: Array) -> Region:
    """Any choice of whole rows, where a row takes several indices to name."""
    hit = np.asarray(marked.any(axis=-1, keepdims=True))
    indices = np.argwhere(hit[..., 0])
    facts = {"amount": len(indices), "indices": indices[: _MAX_LISTED // 2].tolist()}
    bits = _choice_bits(hit.size, len(indices))
    return Region(np.broadcast_to(hit, marked.shape), bits, "row", "wrong_rows", facts)


def _line(axis: int, ndim: int) -> str:
    return "column" if axis == ndim - 1 else "row"


def _span_bits(length: int) -> float:
    return math.log2(length * (length + 1) / 2)


def _choice_bits(length: int, chosen: int) -> float:
    """How many, then which. The extra bit lets a plain span win a tie."""
    return math.log2(length) + log_choose(length, chosen) + 1


def _spare(miss: float) -> int:
    """How many positions in a row may look right by chance, if each does with chance `miss`."""
    return int(math.log(_PLAUSIBLE) / math.log(miss)) if 0 < miss < 1 else 0


def _stretch(span: Span, length: int, spare: int) -> Span:
    """The whole axis, an aligned block or the tail, if it is at most `spare` longer."""
    first, last = span
    width = 1 << (first ^ last).bit_length()  # of the smallest aligned block that holds both
    start = first // width * width
    blocks = [(start, min(start + width, length) - 1)] if width >= _MIN_BLOCK else []
    for wider in ((0, length - 1), *blocks, (first, length - 1)):
        if (first - wider[0]) + (wider[1] - last) <= spare:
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


def _stride(indices: Array) -> int | None:
    steps = np.diff(indices)
    even = len(indices) >= _MIN_PROGRESSION and steps[0] > 1 and (steps == steps[0]).all()
    return int(steps[0]) if even else None
