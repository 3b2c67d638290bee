"""Patterns in the elements that a message prints."""

import cmath
import math
from collections.abc import Callable, Sequence

from ..._core.finding import Finding
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, finest
from .bits import fits, significant_bits
from .measures import Measures, is_wide
from .pairs import Pair, size

# A relation holds if it leaves a fiftieth of each error. Three elements do so by chance about
# once in a few thousand.
_LEFT_OVER = 0.02
_MIN_PAIRS = 3
# One sum's error scales all that it normalises, so a small factor may be rounding. These are
# `compare`'s limits on what rounding gives in any ordinary program, in ulp.
_BEYOND_WIDE, _BEYOND_NARROW = 512, 8
# A cast moves a value by half an ulp; a whole computation in the narrow format, by dozens.
_NARROW_ULP = 64


def beyond_rounding(format: Format | None) -> float:
    """A relative error that rounding does not reach. An unknown format may be bfloat16."""
    format = format or BFLOAT16
    return (_BEYOND_WIDE if is_wide(format) else _BEYOND_NARROW) * format.eps


def non_finite(measures: Measures) -> Finding | None:
    sides = {
        "actual" if cmath.isfinite(pair.expected) else "expected"
        for pair in measures.shown
        if cmath.isfinite(pair.actual) != cmath.isfinite(pair.expected)
    }
    largest = measures.message.figures.get("max_abs", 0.0)
    if not (sides or measures.message.non_finite or not math.isfinite(largest)):
        return None
    if measures.shown and not sides and all(not each.is_finite for each in measures.shown):
        return Finding("ill-posed", "non-finite", "log_both_non_finite")
    facts = {"non_finite_in": sides.pop() if len(sides) == 1 else None}
    if facts["non_finite_in"] == "expected" or (largest == math.inf and measures.format == FLOAT16):
        return Finding("undecided", None, "log_non_finite", facts | {"symptom": "NaN or infinity"})
    return Finding("bug", "non-finite", "log_non_finite", facts)


def narrow_grid(measures: Measures) -> Finding | None:
    """Results that are numbers of a narrower format than their own, as the expected are not."""
    stored, pairs = measures.stored, measures.exact
    if stored is None or not pairs or not measures.scale or not measures.max_abs:
        return None
    bits = max(significant_bits(each.actual) for each in pairs)
    for format in (BFLOAT16, FLOAT16, FLOAT32):
        is_narrower = format.fraction_bits < stored.fraction_bits
        fills_it = format.fraction_bits - 2 <= bits <= format.fraction_bits + 1
        is_near = measures.max_abs <= _NARROW_ULP * format.eps * measures.scale and all(
            each.error <= _NARROW_ULP * format.eps * size(each.expected) for each in pairs
        )
        if is_narrower and fills_it and is_near:
            if any(fits(each.expected, format) for each in pairs):
                return None
            is_cast = all(each.error <= format.eps * size(each.expected) for each in pairs)
            facts = {"format": format.name, "stored": stored.name, "shown": len(pairs)}
            firm = len(pairs) >= _MIN_PAIRS and (is_cast or format == FLOAT32)
            return Finding("precision-loss", format.name, "log_narrow_values", facts, firm=firm)
    return None


def simple_relation(measures: Measures) -> Finding | None:
    pairs = measures.failing
    if measures.message.detail.get("shown") == "first" or not pairs:
        return None
    if all(0 < size(each.actual) < FLOAT64.tiny < size(each.expected) for each in pairs):
        return Finding("bug", None, "log_garbage", {"example": size(pairs[0].actual)})
    # What cancellation leaves of terms near 1 is a few steps of their grid, in any ratio.
    if max(each.error for each in pairs) < beyond_rounding(finest(FLOAT32, measures.format)):
        return None
    return relation_in(pairs, beyond_rounding(measures.format), measures.is_whole)


def relation_in(pairs: Sequence[Pair], least: float, is_whole: bool) -> Finding | None:
    """A rule that turns each expected value into the actual one, and moves it by `least`."""
    first = max(pairs, key=lambda each: size(each.expected))
    scale = size(first.expected)
    distinct = len({each.expected for each in pairs})
    if distinct < _MIN_PAIRS - 1 or max(each.error for each in pairs) <= least * scale:
        return None

    def holds(rule: Callable[[complex], complex]) -> bool:
        return (
            all(
                size(each.actual - rule(each.expected)) <= 2 * each.slack + _LEFT_OVER * each.error
                for each in pairs
            )
            and sum(each.error * _LEFT_OVER > each.slack for each in pairs) >= _MIN_PAIRS - 1
        )

    def found(cause: str, **facts: object) -> Finding:
        facts = {"relation": cause, "shown": len(pairs), **facts}
        return Finding("bug", cause, "log_relation", facts, firm=distinct >= _MIN_PAIRS)

    factor, offset = first.actual / first.expected, first.actual - first.expected
    if not any(each.actual for each in pairs):
        return found("zeros")
    if holds(lambda value: -value):
        return found("sign")
    if holds(lambda value: value.conjugate()) or holds(lambda value: -value.conjugate()):
        return found("conjugate")
    if distinct >= _MIN_PAIRS and holds(lambda value: factor * value):
        return found("scale", factor=factor)
    if distinct >= _MIN_PAIRS and holds(lambda value: value + offset):
        return found("offset", offset=offset)
    return found("layout") if is_whole and distinct > _MIN_PAIRS and _is_reordered(pairs) else None


def _is_reordered(pairs: Sequence[Pair]) -> bool:
    def in_order(values: list[complex]) -> list[complex]:
        return sorted(values, key=lambda value: (value.real, value.imag))

    slack = max(each.slack for each in pairs) + min(each.error for each in pairs) * _LEFT_OVER
    sides = in_order([each.actual for each in pairs]), in_order([each.expected for each in pairs])
    return all(size(a - b) <= slack for a, b in zip(*sides, strict=True))
