"""Rounding or bug, from two arrays alone."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.errors import InputError
from ..._core.formats import FLOAT32, FORMATS, Format, finest
from ..._core.tree import Path, StructureMismatch, align, flatten, label
from ..._messages.compare import SEVERITY
from ..._precision import Precision, parse_precision
from ..._verdict import Finding, Verdict, Where
from ..convert import Array, as_array
from ..sides import Sides
from .census import Census
from .limits import Limits, limits_for
from .location import locate_in
from .relations import relation_in
from .ruler import FloatRuler, Ruler
from .scan import CLOSE_ULP, all_close, all_equal, any_finite
from .shapes import wrong_shape, wrong_structure
from .survey import Survey
from .values import gross

# Operands cut to a format move a product by about 0.3 eps of its norm, 0.7 if truncated. These
# bounds take in a few such products among exact ones, and a deep model of them.
_LEAD_EPS = (0.1, 3.0)


def compare(actual: Any, expected: Any, *, precision: Precision | str | None = None) -> Verdict:
    """Say whether two results differ by rounding, without the program that made them.

    Arrays within 2 ulp are `rounding`. So are arrays with no pattern in their difference and
    no element more than 32 ulp off in float32 and float64, or 4 ulp in 16 bits; an element
    near zero may also carry the absolute error that the larger ones show. Since the program
    is unknown, `rounding` is never more than `likely`, and a larger error with no pattern is
    `undecided`: `judge` can settle it.

    Args:
        actual: The result under test: a tensor, a NumPy or JAX array, or nested tuples,
            lists and dicts of them.
        expected: What it should be. If the dtypes differ, the coarser one sets the ulp.
        precision: A contract or its name. One that narrows the arithmetic makes the
            limit 4 ulp of that format, or 6 for "tf32".

    Raises:
        InputError: If the contract is unknown, or either side holds anything but numbers.
    """
    contract = parse_precision(precision).declared
    got, due = _arrays(actual, "actual"), _arrays(expected, "expected")
    for name, arrays in (("actual", got), ("expected", due)):
        if not arrays:
            raise InputError(f"{name} holds no arrays")
    try:
        paired = align(got, list(due))
    except StructureMismatch as mismatch:
        return wrong_structure(str(mismatch)).verdict(str(contract))
    findings = []
    for path, array in zip(due, paired, strict=True):
        finding = compare_arrays(array, due[path], contract)
        findings.append(replace(finding, where=replace(finding.where, output=label(path))))
        if finding.kind == "bug":
            break
    return verdict_of(max(findings, key=_rank), contract)


def verdict_of(finding: Finding, contract: Precision) -> Verdict:
    if finding.kind != "rounding":
        return finding.verdict(str(contract))
    passed = replace(finding, where=Where())
    return passed.verdict(str(contract), resolution=finding.facts.get("resolution"))


def _rank(finding: Finding) -> tuple[int, float]:
    return SEVERITY.index(finding.kind), finding.facts.get("resolution", 0.0)


def _arrays(result: Any, name: str) -> dict[Path, Array]:
    leaves = flatten(result)
    plain = leaves and all(type(leaf) in (bool, int, float, complex) for leaf in leaves.values())
    if plain and isinstance(result, list):
        # A list of numbers is one array, as from tolist(), unless it is ragged.
        with suppress(ValueError):
            if (array := np.array(result)).dtype != object:
                leaves = {(): array}
    return {path: as_array(leaf, name) for path, leaf in leaves.items()}


@np.errstate(all="ignore")
def compare_arrays(actual: Array, expected: Array, contract: Precision) -> Finding:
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
            notes = {"notes": [{"finding": "integer_ties"}]}
            finding = replace(finding, firm=False, facts=finding.facts | notes)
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
        "notes": [_note(lead)] if lead else _size_leads(census.figures, ruler.stored, contract),
    }
    where = lead.where if lead else Where()
    return Finding("undecided", None, "unexplained_difference", census.figures | facts, where=where)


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


def _note(lead: Finding) -> dict[str, Any]:
    return {"finding": "pattern_lead", "lead": {"finding": lead.message_id, **lead.facts}}


def _size_leads(
    measured: dict[str, Any], stored: Format, contract: Precision
) -> list[dict[str, Any]]:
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
        return []
    in_convolutions = contract.conv_operands if contract.conv_operands in formats else None
    return [{"finding": "size_lead", "formats": formats, "in_convolutions": in_convolutions}]
