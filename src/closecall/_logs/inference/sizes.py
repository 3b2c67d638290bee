"""Verdicts from the size of an error. None is more than likely: a bug can have any size."""

import math
from typing import Any

from ..._formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TF32, Format
from ..._verdict import Finding
from .measures import FEW_STEPS, Measures

# In eps, which is 1 or 2 ulp. The wide limits are `compare`'s: 6 sigma for a sum of 700 terms,
# and a mean of 8. Narrow formats sum in float32, so only a store or two on each side count.
_EACH = {True: 32, False: 2}  # by whether the format is float32 or wider
_MEAN = {True: 8, False: 1}
# No format lies between float64 and float32, and a wrong formula is off by more than 1e-11.
_FLOAT64_NOISE = 2.0**-36
_FEW = 0.05  # of the elements: the tail of a distribution, and not its body
_MANY_ELEMENTS = 16  # enough for a share of them to mean something
# A cancelled element keeps its neighbours' absolute error. It has two digits left at least, or
# the failure may as well be a fault in the small elements.
_CANCELLED, _CANCELLED_IN_FEW = 1e-3, 1e-2
# Sums of terms near 1 have partial sums up to here; beyond it, short steps mean a 16-bit grid.
_ORDINARY_SIZES = (0.5, 64.0)
_MAX_SUM_STEPS = 64  # the limit of 32 eps
# TF32 or bfloat16 moves results of ordinary size by less than this, unless sums are very long.
_GROSS_ABSOLUTE, _GROSS_RELATIVE, _GROSS_SHARE = 0.25, 0.25, 0.1
_GROSS_OVER_ATOL = 20
_NEARLY_ALL = 0.9


def nothing_differs(measures: Measures) -> Finding | None:
    if measures.message.figures.get("mismatched") == 0:
        return Finding("undecided", None, "log_no_mismatch", {"symptom": "no element differs"})
    return None


def integers(measures: Measures) -> Finding | None:
    if not measures.is_integer or measures.max_abs is None:
        return None
    is_quantised = measures.dtype in ("int8", "uint8")
    is_rare = (measures.share or 1.0) <= _FEW
    if is_rare or (is_quantised and measures.max_abs <= 1.5):
        facts = {"symptom": "a few integers differ", "largest": round(measures.max_abs)}
        return Finding("undecided", None, "log_integer_ties", facts)
    return Finding("bug", None, "log_integers", {"largest": round(measures.max_abs)})


def rounding(measures: Measures) -> Finding | None:
    format = measures.format
    if (ulp := measures.message.ulp) is not None:
        limit = _EACH[_is_wide(format)] if format else _EACH[False]
        return _rounding("counted", format, ulp, limit) if ulp <= limit else None
    if format and _is_off_on_average(measures, format):
        return None
    return _each_is_near(measures) or _near_for_its_scale(measures) or _few_steps(measures)


def _is_wide(format: Format | None) -> bool:
    return format in (FLOAT32, FLOAT64)


def _rounding(basis: str, format: Format | None, ulp: float, limit: float) -> Finding:
    facts: dict[str, Any] = {"basis": basis, "unit": format and format.name}
    facts["resolution"] = format and limit * format.eps
    return Finding("rounding", None, "log_rounding", facts | {"ulp": ulp, "limit_ulp": limit})


def _is_off_on_average(measures: Measures, format: Format) -> bool:
    """Most elements over a loose rtol are a small fault, such as a wrong epsilon."""
    is_most = (measures.share or 0) > 0.5 and (measures.total or 0) >= _MANY_ELEMENTS
    mean = _FLOAT64_NOISE / 4 if format == FLOAT64 else _MEAN[_is_wide(format)] * format.eps
    return is_most and (measures.rtol or 0) >= mean


def _format_or_float32(measures: Measures) -> Format | None:
    """Few steps put both sides on one grid, as they would not be if one had lost digits."""
    steps = measures.steps
    is_on_grid = steps is not None and steps.amount <= _MAX_SUM_STEPS
    is_float32 = is_on_grid and (measures.max_rel or 1) >= FLOAT32.unit
    return measures.format or (FLOAT32 if is_float32 else None)


def _each_is_near(measures: Measures) -> Finding | None:
    format, relative = _format_or_float32(measures), measures.max_rel
    if relative is None:
        return None
    if measures.format in (None, FLOAT64) and relative <= _FLOAT64_NOISE:
        return _rounding("own", FLOAT64, relative / FLOAT64.eps, _FLOAT64_NOISE / FLOAT64.eps)
    if format is None or format.is_float8:
        return None
    limit = _EACH[_is_wide(format)]
    if not _is_wide(format) and (measures.share or 1) <= _FEW:
        limit *= 2  # the tail of two stores on each side, as in `compare`
    # The quotient was itself rounded.
    is_near = relative <= limit * format.eps * (1 + format.eps)
    return _rounding("own", format, relative / format.eps, limit) if is_near else None


def _near_for_its_scale(measures: Measures) -> Finding | None:
    format, scale, largest = _format_or_float32(measures), measures.scale, measures.max_abs
    if not (format and scale and largest) or format.is_float8:
        return None
    is_few = (measures.share or 1) <= _FEW
    relative = measures.max_rel
    if relative is None and measures.exact:  # old PyTorch prints the worst element alone
        is_harmless = is_few or largest <= FEW_STEPS * format.eps * scale
    else:
        is_harmless = (relative or math.inf) <= (_CANCELLED_IN_FEW if is_few else _CANCELLED)
    ulp, limit = largest / (format.eps * scale), _EACH[_is_wide(format)]
    is_harmless &= _is_wide(format) or is_few
    return _rounding("scale", format, ulp, limit) if ulp <= limit and is_harmless else None


def _few_steps(measures: Measures) -> Finding | None:
    """With no values printed, the error's own last bit tells the size of the terms."""
    steps, format = measures.steps, measures.format or FLOAT32
    if steps is None or measures.scale or not _is_wide(format) or measures.share is None:
        return None
    low, high = _ORDINARY_SIZES
    is_ordinary = low <= steps.size / format.eps <= high
    is_ordinary |= (measures.max_rel or 1) < FLOAT16.unit / 4  # finer than any 16-bit grid
    # A grid of 16 bits has steps as fine among small values, but then many elements fail.
    is_rare = measures.share <= (_FEW if steps.amount <= FEW_STEPS else 0.25)
    is_harmless = (measures.max_rel or 0) <= (
        _CANCELLED if steps.amount <= 8 else _CANCELLED_IN_FEW
    )
    is_16_bit = steps.amount <= FEW_STEPS and (measures.max_rel or 1) >= FLOAT16.unit
    if steps.amount <= _MAX_SUM_STEPS and is_ordinary and is_rare and is_harmless and not is_16_bit:
        return _rounding("steps", format, steps.amount, _MAX_SUM_STEPS)
    return None


def lost_precision(measures: Measures) -> Finding | None:
    stored, relative, steps = measures.format, measures.max_rel, measures.steps
    if relative is None or not _is_wide(stored) or stored is None:
        return None
    is_most = (measures.share or 0) >= 0.5
    narrow = None
    if stored == FLOAT64 and FLOAT32.unit / 8 <= relative <= 8 * FLOAT32.eps:
        # With float32's errors most elements fail, unless the test allows nearly that much.
        is_loose = max(measures.rtol or 0, measures.atol or 0) >= FLOAT32.unit / 8
        narrow = FLOAT32 if is_most or is_loose else None
    for format in (TF32, BFLOAT16):
        # The worst of many roundings comes just under the unit roundoff, and never over it.
        is_many = is_most and (measures.total or 0) >= _MANY_ELEMENTS
        if is_many and 0.8 * format.unit <= relative <= format.unit:
            narrow = FLOAT16 if format == TF32 else format
        elif steps and steps.amount == 1 and math.isclose(relative, format.unit, rel_tol=1e-3):
            narrow = format  # a round value is off by exactly one rounding
    if narrow is None:
        return None
    facts = {"format": narrow.name, "stored": stored.name, "relative": relative}
    return Finding("precision-loss", narrow.name, "log_narrow_size", facts)


def gross(measures: Measures) -> Finding | None:
    """Errors as large as the results, in too many elements for a tie or a threshold."""
    largest, relative = measures.max_abs, measures.max_rel
    if (measures.dtype or "").startswith("float8") or (relative or 1) < _GROSS_RELATIVE / 8:
        return None
    if measures.scale and len(measures.finite) > 2:
        is_gross = _is_gross_as_printed(measures)
    else:
        is_gross = largest is not None and _is_gross_by_figures(measures, largest)
    facts = {"largest": largest, "typical": measures.typical_error, "share": measures.share}
    return Finding("bug", None, "log_gross", facts) if is_gross else None


def _is_gross_as_printed(measures: Measures) -> bool:
    share = measures.share or len(measures.failing) / len(measures.finite)
    # A deep model in bfloat16 drifts by a few percent; in a wide format nothing does.
    least = _GROSS_RELATIVE / (2.5 if _is_wide(measures.format) else 1)
    is_large = (measures.typical_error or 0) >= least
    is_large |= share >= 2 * _GROSS_SHARE and (measures.max_abs or 0) >= (measures.scale or 0)
    return is_large and share >= _GROSS_SHARE and _is_over_atol(measures, measures.scale or 0)


def _is_over_atol(measures: Measures, size: float) -> bool:
    """Results that are all near zero may be nothing but the residue of cancellation."""
    return size >= max(_GROSS_OVER_ATOL * (measures.atol or 0), 1e-3)


def _is_gross_by_figures(measures: Measures, largest: float) -> bool:
    share, steps, format = measures.share or 0.0, measures.steps, measures.format
    relative = measures.max_rel or (largest / measures.scale if measures.scale else 0.0)
    if share < _GROSS_SHARE or relative < _GROSS_RELATIVE or not _is_over_atol(measures, largest):
        return False
    is_many = share >= _NEARLY_ALL and (measures.total or 0) >= _MANY_ELEMENTS
    if is_many and (measures.rtol or 0) >= 1e-2 and largest >= _GROSS_ABSOLUTE / 4:
        return True  # nine in ten are off by over 1%: the typical one, by ten times that
    if largest < _GROSS_ABSOLUTE:
        return False
    if steps is None or (measures.scale and largest >= _GROSS_RELATIVE * measures.scale):
        return True
    # A count of steps bounds the error's share of its own element from below, if the grid is
    # the format's. A short count in a wide format is some other grid: integers, or 16 bits.
    if steps.amount < 2**FLOAT16.fraction_bits * 2:
        eps = format.eps if format and format.is_half else BFLOAT16.eps
        is_round = _is_wide(format) and is_many and measures.message.default_dtype == "float32"
        return is_round or steps.amount * eps >= _GROSS_RELATIVE / 2
    return format == FLOAT64 or steps.amount * FLOAT32.eps >= _GROSS_RELATIVE / 8
