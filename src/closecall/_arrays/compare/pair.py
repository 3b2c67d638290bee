"""The finding for one pair of arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.finding import Finding, Note, Where
from ..._core.formats import FLOAT32, FORMATS, Format, finest
from ..._precision import Precision
from ..convert import Array
from ..sides import Sides
from .census import Census
from .limits import Limits, limits_for
from .location import locate_in
from .relations import relation_in
from .ruler import FloatRuler, Ruler
from .scan import CLOSE_ULP, all_close, all_equal, any_finite
from .shapes import wrong_shape
from .survey import Survey
from .values import gross

# Operands cut to a format move a product by about 0.3 eps of its norm, 0.7 if truncated. These
# bounds take in a few such products among exact ones, and a deep model of them.
_LEAD_EPS = (0.1, 3.0)


@np.errstate(all="ignore")
def compare_arrays(
    actual: Array, expected: Array, contract: Precision, output: int | str | None = None
) -> Finding:
    """`output` is the name of the pair, for the place of a fault."""
    finding = _compare(actual, expected, contract).under(contract)
    if finding.passes:
        return replace(finding, where=Where(), resolution=finding.facts.get("resolution"))
    return finding.at(output=output)


def _compare(actual: Array, expected: Array, contract: Precision) -> Finding:
    if actual.shape != expected.shape:
        return wrong_shape(actual.shape, expected.shape)
    sides = Sides(actual, expected)
    if (stored := sides.format) is None:
        return _compare_integers(sides)
    if not all_close(sides, stored):
        return _diagnose(Survey(FloatRuler(sides, stored, contract)), contract)
    if sides.size and not any_finite(sides):
        return Finding("ill-posed", "non-finite", "nothing_finite", firm=True)
    facts = {"close_ulp": CLOSE_ULP, "stored": stored.name, "total": sides.size}
    return _rounding(limits_for(stored, contract), facts)


def _compare_integers(sides: Sides) -> Finding:
    if all_equal(sides):
        return Finding("rounding", None, "equal_integers", {"limit_ulp": 0, "total": sides.size})
    census = Census.of(Ruler(sides))
    finding = gross(census.scene.difference) or relation_in(census.scene) or locate_in(census.scene)
    # A near-tie in the floats behind them changes a few scattered integers, or swaps them.
    if finding is None or finding.message_id in ("wrong_elements", "reordered") or not finding.firm:
        if census.figures["max_abs"] <= 1:
            finding = Finding("undecided", None, "integers_off_by_one")
        else:
            finding = finding or Finding("bug", None, "integers_differ")
            finding = finding.with_note("integer_ties", casts_doubt=True)
    return _with_figures(finding, census)


def _diagnose(survey: Survey, contract: Precision) -> Finding:
    census, ruler, limits = survey.census, survey.ruler, survey.ruler.limits
    pattern = survey.pattern()
    if pattern and _is_conclusive(pattern, survey):
        return _with_figures(pattern, census)
    within = not census.wrong.amount and ruler.mean_ulp <= limits.mean
    doubt = _doubt(survey) if within and not pattern else None
    if within and not pattern and not doubt:
        seen = {"largest_ulp": survey.largest_ulp, "cancelling": ruler.noise > 0}
        return _with_figures(_rounding(limits, seen), census)
    lead = pattern or survey.place_above_background()
    facts = _limit_facts(limits) | {
        "largest_ulp": survey.largest_ulp,
        "mean_ulp": ruler.mean_ulp,
        "doubt": doubt or ("pattern" if within else "size"),
    }
    notes = (_note(lead),) if lead else _size_leads(census.figures, ruler.stored, contract)
    where = lead.where if lead else Where()
    return Finding(
        "undecided",
        None,
        "unexplained_difference",
        census.figures | facts,
        where=where,
        notes=notes,
    )


def _doubt(survey: Survey) -> str | None:
    """What makes errors that are within the limits look unlike rounding."""
    if survey.hides_small_elements() or survey.is_one_sided():
        return "small_elements"
    return "outlier" if survey.has_outlier() else None


def _is_conclusive(pattern: Finding, survey: Survey) -> bool:
    """A small error can have a pattern and be rounding: one sum's error scales a whole row."""
    if pattern.kind == "precision-loss" or pattern.cause == "non-finite":
        return True
    if pattern.cause == "zeros":
        # What was expected may itself be the residue of terms near 1 that cancel exactly.
        residue = survey.ruler.limits.each * finest(survey.ruler.stored, FLOAT32).eps
        return survey.ruler.typical.largest > residue
    if pattern.message_id in ("wrong_slices", "wrong_rows") and not pattern.firm:
        return False  # some rows of an ill-conditioned sum are lucky, and the others are not
    return survey.is_beyond_rounding


def _limit_facts(limits: Limits) -> dict[str, Any]:
    return {"limit_ulp": limits.each, "mean_limit_ulp": limits.mean, "unit": limits.format.name}


def _rounding(limits: Limits, facts: dict[str, Any]) -> Finding:
    resolution = {"resolution": limits.each * limits.format.eps}
    return Finding("rounding", None, "within_ulp", facts | _limit_facts(limits) | resolution)


def _with_figures(finding: Finding, census: Census) -> Finding:
    where = finding.where
    if finding.cause is None and finding.kind == "bug":
        where = Where(ranges=census.ranges)
    return replace(finding, facts=census.figures | finding.facts, where=where)


def _note(lead: Finding) -> Note:
    return Note("pattern_lead", {"lead": {"finding": lead.message_id, **lead.facts}})


def _size_leads(measured: dict[str, Any], stored: Format, contract: Precision) -> tuple[Note, ...]:
    """The narrower formats whose rounding is about as large as this error."""
    error, (low, high) = measured["relative_error"] or 0.0, _LEAD_EPS
    formats = [
        name
        for name in ("float32", "tf32", "float16", "bfloat16")
        if FORMATS[name].fraction_bits < stored.fraction_bits
        and low <= error / FORMATS[name].eps <= high
        and (name != "tf32" or stored == FLOAT32)
    ]
    if not formats:
        return ()
    in_convolutions = contract.conv_operands if contract.conv_operands in formats else None
    return (Note("size_lead", {"formats": formats, "in_convolutions": in_convolutions}),)
