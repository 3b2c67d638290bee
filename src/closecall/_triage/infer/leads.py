"""What to suspect when the numbers settle nothing."""

from collections.abc import Iterator
from typing import Any

from ..._core.finding import Finding, Note
from ..._core.formats import FLOAT32, FLOAT64
from .measures import FEW_STEPS, Measures

# Operands cut to a format move one product by about 0.3 eps of its norm. The ranges run from a
# few such products among exact ones to a deep model of them.
_SIZES = {"float32": (1e-9, 1e-5), "tf32": (3e-5, 1e-2), "bfloat16": (1e-2, 6e-2)}
_FEW = 0.05  # of the elements
_TELLING = 8  # printed elements, of which one may be wrong and still stand alone
_NEAR_MISS = 2  # times the limit
_WHOLLY_WRONG = 0.1  # both absolute and relative


def undecided(measures: Measures) -> Finding:
    notes = tuple(_leads(measures))
    facts: dict[str, Any] = {
        "largest": measures.max_abs,
        "typical": measures.typical_error if len(measures.finite) > 2 else None,
        "ulp": measures.message.ulp,
        "unit": measures.format and measures.format.name,
        "headline": measures.message.headline,
    }
    if notes and notes[0].message_id == "log_size_lead":
        facts["lead"] = notes[0].facts["format"]
        facts["symptom"] = f"errors of the size of {facts['lead']}"
    return Finding("undecided", None, "log_undecided", facts, notes=notes)


def _leads(measures: Measures) -> Iterator[Note]:
    format, steps = measures.format, measures.steps
    largest, relative, share = measures.max_abs or 0.0, measures.max_rel, measures.share
    # Narrow operands spoil nearly every element, so a size says nothing if most are right.
    pairs = measures.finite
    is_lone = (
        len(pairs) >= _TELLING
        and 0 < sum(p.error > p.slack for p in pairs) <= len(pairs) / _TELLING
    )
    if format and format.is_half:
        if steps and steps.amount <= FEW_STEPS:
            yield Note("log_steps_lead", {"steps": steps.amount, "unit": format.name})
    elif not is_lone and (error := _relative_error(measures)) is not None:
        for name, (low, high) in _SIZES.items():
            if low <= error < high and (name == "float32") == (format == FLOAT64):
                yield Note("log_size_lead", {"format": name, "relative": error})
        if format in (None, FLOAT32) and FLOAT32.eps < error < _SIZES["tf32"][0]:
            yield Note("log_long_sum_lead", {"ulp": error / FLOAT32.eps})
    if is_lone or (share and share <= _FEW and min(largest, relative or 1) >= _WHOLLY_WRONG):
        yield Note("log_outlier_lead", {})
    limits = ((largest, measures.atol), (relative, measures.rtol))
    if any(found and limit and found <= _NEAR_MISS * limit for found, limit in limits):
        yield Note("log_near_miss_lead", {})


def _relative_error(measures: Measures) -> float | None:
    """As a share of a typical result, which the largest relative error far overstates."""
    if measures.typical_error:
        return measures.typical_error
    if measures.scale and measures.max_abs:
        return measures.max_abs / measures.scale
    steps, relative = measures.steps, measures.max_rel
    estimates = [relative] if relative else []
    if steps and measures.format != FLOAT64 and steps.amount > FEW_STEPS:
        estimates.append(steps.amount * FLOAT32.eps)
    elif measures.max_abs:
        estimates.append(measures.max_abs)  # as if the results were near 1
    return min(estimates, default=None)
