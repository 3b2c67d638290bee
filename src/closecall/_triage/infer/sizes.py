"""Verdicts from the size of an error. None is more than likely: a bug can have any size.

The powers of two beside a format's unit are margins, fitted to benchmarks/triage_verdicts.py.
"""

import math
from typing import Any

from ..._core.finding import Finding
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TF32, Format
from .measures import FEW_STEPS, MANY_ELEMENTS, Measures, is_wide

# In eps, which is 1 or 2 ulp. The wide limits are `compare`'s: 6 sigma for a sum of 700 terms,
# and a mean of 8. Narrow formats sum in float32, so only a store or two on each side count.
_EACH = {True: 32, False: 2}  # by whether the format is float32 or wider
_MEAN = {True: 8, False: 1}
# No format lies between float64 and float32, and a wrong formula is off by more than 1e-11.
_FLOAT64_NOISE = 2.0**-36
_FLOAT64_CANCELLED = FLOAT32.unit / 64  # far under what one step in float32 would leave
_FEW, _TAIL = 0.05, 0.25  # of the elements: not the body of a distribution
# A cancelled element keeps its neighbours' absolute error. It has two digits left at least, or
# the failure may as well be a fault in the small elements.
_CANCELLED, _CANCELLED_IN_FEW = 1e-3, 1e-2
# Sums of terms near 1 have partial sums up to here; beyond it, short steps mean a 16-bit grid.
_ORDINARY_SIZES = (0.25, 64.0)
_MAX_SUM_STEPS = 64  # the limit of 32 eps


def nothing_differs(measures: Measures) -> Finding | None:
    if measures.message.figures.get("mismatched") == 0:
        return Finding("undecided", None, "log_no_mismatch", {"symptom": "no element differs"})
    return None


def integers(measures: Measures) -> Finding | None:
    if not measures.is_integer or measures.max_abs is None:
        return None
    is_quantised = measures.dtype in ("int8", "uint8")
    is_rare = (measures.share or 1.0) <= _FEW
    if is_rare or (is_quantised and measures.max_abs < 2):  # one level apart
        facts = {"symptom": "a few integers differ", "largest": round(measures.max_abs)}
        return Finding("undecided", None, "log_integer_ties", facts)
    return Finding("bug", None, "log_integers", {"largest": round(measures.max_abs)})


def rounding(measures: Measures) -> Finding | None:
    format = measures.format
    if "shown" in measures.message.detail:  # the elements that are not may be far worse
        return None
    if (ulp := measures.message.ulp) is not None:
        limit = _EACH[is_wide(format)] if format else _EACH[False]
        return _rounding("counted", format, ulp, limit) if ulp <= limit else None
    if format and _is_off_on_average(measures, format):
        return None
    return _each_is_near(measures) or _near_for_its_scale(measures) or _few_steps(measures)


def _rounding(basis: str, format: Format | None, ulp: float, limit: float) -> Finding:
    facts: dict[str, Any] = {"basis": basis, "unit": format and format.name}
    facts["resolution"] = format and limit * format.eps
    return Finding("rounding", None, "log_rounding", facts | {"ulp": ulp, "limit_ulp": limit})


def _is_off_on_average(measures: Measures, format: Format) -> bool:
    """Most elements over a loose rtol are a small fault, such as a wrong epsilon."""
    is_most = (measures.share or 0) > 0.5 and (measures.total or 0) >= MANY_ELEMENTS
    mean = _FLOAT64_NOISE / 4 if format == FLOAT64 else _MEAN[is_wide(format)] * format.eps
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
    limit = _EACH[is_wide(format)]
    if not is_wide(format) and (measures.share or 1) <= _FEW:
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
    ulp, limit = largest / scale / format.eps, _EACH[is_wide(format)]
    is_harmless &= is_wide(format) or is_few
    return _rounding("scale", format, ulp, limit) if ulp <= limit and is_harmless else None


def _few_steps(measures: Measures) -> Finding | None:
    """With no values printed, the error's own last bit tells the size of the terms."""
    steps, format = measures.steps, measures.format or FLOAT32
    relative, largest = measures.max_rel or 0.0, measures.max_abs or math.inf
    if format == FLOAT64 and largest <= _FLOAT64_NOISE and 0 < relative <= _FLOAT64_CANCELLED:
        return _rounding("absolute", format, largest / format.eps, _FLOAT64_NOISE / format.eps)
    if steps is None or steps.amount > _MAX_SUM_STEPS or not is_wide(format):
        return None
    if measures.scale or measures.share is None or relative > _CANCELLED_IN_FEW:
        return None
    low, high = _ORDINARY_SIZES
    terms = steps.size / format.eps
    # A few steps of a 16-bit grid look the same, but no relative error on it is this small.
    is_fine = 0 < relative < FLOAT16.unit / 4
    if steps.amount <= FEW_STEPS and not is_fine and measures.format is None:
        return None
    is_tiny = terms >= low and largest <= _MAX_SUM_STEPS * format.eps
    is_tail = measures.share <= _TAIL and (low <= terms <= high or is_fine)
    if is_tiny or (is_tail and (steps.amount > FEW_STEPS or is_fine)):
        return _rounding("steps", format, steps.amount, _MAX_SUM_STEPS)
    return None


def lost_precision(measures: Measures) -> Finding | None:
    stored, relative, steps = measures.format, measures.max_rel, measures.steps
    if relative is None or not is_wide(stored) or stored is None:
        return None
    is_most = (measures.share or 0) >= 0.5
    narrow = None
    if stored == FLOAT64 and FLOAT32.unit / 4 <= relative <= 8 * FLOAT32.eps:
        # With float32's errors most elements fail, unless the test allows nearly that much.
        is_loose = max(measures.rtol or 0, measures.atol or 0) >= FLOAT32.unit / 8
        narrow = FLOAT32 if is_most or is_loose else None
    for format in (TF32, BFLOAT16):
        # The worst of many roundings comes just under the unit roundoff, and never over it.
        is_many = is_most and (measures.total or 0) >= MANY_ELEMENTS
        is_throughout = not steps or steps.amount * stored.eps >= format.unit / 64
        if is_many and is_throughout and 0.9 * format.unit <= relative <= format.unit:
            narrow = FLOAT16 if format == TF32 else format
        elif steps and steps.amount == 1 and math.isclose(relative, format.unit, rel_tol=1e-3):
            narrow = format  # a round value is off by exactly one rounding
    if narrow is None:
        return None
    facts = {"format": narrow.name, "stored": stored.name, "relative": relative}
    return Finding("precision-loss", narrow.name, "log_narrow_size", facts)
