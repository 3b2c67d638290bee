"""Errors that are too large for any precision.

The largest relative error says nothing alone, since some result is always near zero. What counts
is the error beside a typical result: from printed values, or from the largest error's last bit.
The fractions of the limits below were fitted to benchmarks/triage_verdicts.py.
"""

from ..._core.finding import Finding
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32
from .measures import MANY_ELEMENTS, Measures, is_wide

# TF32 or bfloat16 moves results of ordinary size by less than this, unless sums are very long.
_ABSOLUTE = 0.25
_RELATIVE = 0.25
# One product in bfloat16 is off by 0.4% and a deep model by 2 to 3%, so a wide result is wrong
# from 5% on. A 16-bit result may also have been summed in 16 bits.
_BEYOND_BFLOAT16 = 0.05
_SHARE, _SHARE_IF_WIDE = 0.1, 0.005  # of the elements; fewer may be ties or thresholds
_NEARLY_ALL = 0.9
_OVER_ATOL, _RESIDUE = 20, 1e-3  # smaller results may be what cancellation leaves
# Under a looser rtol only results near zero fail, so the worst of them is no typical one.
_TIGHT_RTOL = 2e-3
_LOOSE_RTOL = 1e-2  # over one ulp of bfloat16, so rounding does not fail nearly all elements


def gross(measures: Measures) -> Finding | None:
    if (measures.dtype or "").startswith("float8"):
        return None
    typical = measures.typical_error if len(measures.finite) > 2 else None
    # Printed values that all differ a little show a general loss, whatever the maxima are.
    is_drift = bool(typical and typical < _BEYOND_BFLOAT16 / 2)
    is_gross = bool(typical and _as_printed(measures, typical))
    if not is_gross and not is_drift and measures.max_abs and measures.share:
        is_gross = _by_figures(measures, measures.max_abs, measures.share)
    facts = {"largest": measures.max_abs, "typical": typical, "share": measures.share}
    return Finding("bug", None, "log_gross", facts) if is_gross else None


def _is_no_residue(measures: Measures, size: float) -> bool:
    return size >= max(_OVER_ATOL * (measures.atol or 0), _RESIDUE)


def _as_printed(measures: Measures, typical: float) -> bool:
    share = measures.share or len(measures.failing) / len(measures.finite)
    least = _BEYOND_BFLOAT16 if is_wide(measures.format) else _RELATIVE
    return typical >= least and share >= _SHARE and _is_no_residue(measures, measures.scale or 0)


def _by_figures(measures: Measures, largest: float, share: float) -> bool:
    relative = measures.max_rel or (largest / measures.scale if measures.scale else 0.0)
    if relative < _BEYOND_BFLOAT16 or not _is_no_residue(measures, largest):
        return False
    is_many = (measures.total or 0) >= MANY_ELEMENTS
    is_nearly_all = is_many and share >= _NEARLY_ALL
    if is_nearly_all and (measures.rtol or 0) >= _LOOSE_RTOL and largest >= _ABSOLUTE / 4:
        return True  # nine in ten are off by over 1%: the typical one, by ten times that
    is_large = largest >= _ABSOLUTE and relative >= _RELATIVE and share >= _SHARE
    worst = _share_of_its_element(measures, largest)
    if worst is None:
        # Round errors in a wide format are those of integers, or of a widened 16-bit result.
        is_round = measures.steps is not None
        return is_large and (not is_round or (is_nearly_all and is_wide(measures.format)))
    if not is_wide(measures.format) or _is_16_bit(measures):
        return is_large and worst >= _RELATIVE / 2
    is_tight = (measures.rtol or 0) <= _TIGHT_RTOL and is_many and share >= _SHARE_IF_WIDE
    is_uniform = share >= 0.5 and worst >= relative / 4
    return (is_large and worst >= _RELATIVE / 8) or (
        is_tight and worst >= (_BEYOND_BFLOAT16 / 2 if is_uniform else _RELATIVE / 2)
    )


def _is_16_bit(measures: Measures) -> bool:
    steps = measures.steps
    return steps is not None and steps.amount < 2 << FLOAT16.fraction_bits


def _share_of_its_element(measures: Measures, largest: float) -> float | None:
    """The largest error over the result that it belongs to, or less."""
    steps, format = measures.steps, measures.format
    if measures.scale:
        return largest / measures.scale
    if steps is None:
        return None
    if format and format.is_half:
        return steps.amount * format.eps
    if _is_16_bit(measures):
        # As many steps of bfloat16 would be gross; a handful may be of any size.
        worst = steps.amount * BFLOAT16.eps
        return worst if worst >= _RELATIVE / 2 else None
    return steps.amount * (format or FLOAT32).eps
