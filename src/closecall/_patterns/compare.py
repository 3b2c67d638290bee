"""Rounding or bug, from two arrays alone."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays.convert import Array, to_numpy
from .._arrays.nesting import Path, StructureMismatch, align, flatten, label
from .._errors import InputError
from .._formats import FLOAT32, FORMATS, Format, coarsest, finest, format_of
from .._precision import Precision, parse
from .._verdict import Finding, Verdict, Where
from .difference import Difference
from .limits import Limits, Spread, limits_for
from .location import locate
from .measures import extent, figures
from .scan import CLOSE_ULP, all_close, all_equal, any_finite
from .shapes import wrong_shape, wrong_structure
from .values import flushed, gross, narrow_grid, relation

_SEVERITY = ("rounding", "ill-posed", "undecided", "precision-loss", "bug")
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
    contract = parse(precision).declared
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
        with np.errstate(all="ignore"):
            finding = _compare_arrays(array, due[path], contract)
        findings.append(replace(finding, where=replace(finding.where, output=label(path))))
        if finding.kind == "bug":
            break
    worst = max(findings, key=_rank)
    if worst.kind != "rounding":
        return worst.verdict(str(contract))
    passed = replace(worst, where=Where())
    return passed.verdict(str(contract), resolution=worst.facts.get("resolution"))


def _rank(finding: Finding) -> tuple[int, float]:
    return _SEVERITY.index(finding.kind), finding.facts.get("resolution", 0.0)


def _arrays(result: Any, name: str) -> dict[Path, Array]:
    leaves = flatten(result)
    plain = leaves and all(type(leaf) in (bool, int, float, complex) for leaf in leaves.values())
    if plain and isinstance(result, list):
        # A list of numbers is one array, as from tolist(), unless it is ragged.
        with suppress(ValueError):
            if (array := np.array(result)).dtype != object:
                leaves = {(): array}
    return {path: to_numpy(leaf, name) for path, leaf in leaves.items()}


def _compare_arrays(actual: Array, expected: Array, contract: Precision) -> Finding:
    if actual.shape != expected.shape:
        return wrong_shape(actual.shape, expected.shape)
    formats = [each for side in (actual, expected) if (each := format_of(side.dtype))]
    if not formats:
        return _compare_integers(actual, expected)
    stored = coarsest(*formats)
    limits = limits_for(stored, contract)
    if not all_close(actual, expected, stored):
        return _diagnose(Spread(actual, expected, stored, limits), contract)
    if actual.size and not any_finite(actual, expected):
        return Finding("ill-posed", "non-finite", "nothing_finite", firm=True)
    return _rounding(limits, {"close_ulp": CLOSE_ULP, "stored": stored.name, "total": actual.size})


def _compare_integers(actual: Array, expected: Array) -> Finding:
    if all_equal(actual, expected):
        return Finding("rounding", None, "equal_integers", {"limit_ulp": 0, "total": actual.size})
    difference = Difference(actual, expected, np.zeros(actual.shape), 0.0, None)
    finding = gross(difference) or relation(difference) or locate(difference)
    # A near-tie in the floats behind them changes a few scattered integers, or swaps them.
    if finding is None or finding.topic in ("wrong_elements", "reordered") or not finding.firm:
        if np.abs(difference.error).max() <= 1:
            finding = Finding("undecided", None, "integers_off_by_one")
        else:
            finding = finding or Finding("bug", None, "integers_differ")
            notes = {"notes": [{"finding": "integer_ties"}]}
            finding = replace(finding, firm=False, facts=finding.facts | notes)
    return _with_figures(finding, difference)


def _diagnose(spread: Spread, contract: Precision) -> Finding:
    if contract.flush_to_zero:
        lost = (spread.actual == 0) | (spread.expected == 0)
        lost &= spread.error < spread.stored.tiny
        actual = np.where(lost, spread.expected, spread.actual)
        spread = Spread(actual, spread.expected, spread.stored, spread.limits)
    difference, limits = spread.difference, spread.limits
    pattern = _pattern(spread)
    if pattern and _is_conclusive(pattern, spread):
        return _with_figures(pattern, difference)
    within = not difference.wrong.any() and spread.mean_ulp <= limits.mean
    doubt = _doubt(spread) if within and not pattern else None
    if within and not pattern and not doubt:
        seen = {"largest_ulp": float(spread.in_ulp.max()), "cancelling": spread.noise > 0}
        return _with_figures(_rounding(limits, seen), difference)
    measured = figures(difference)
    lead = pattern or locate(spread.background)
    facts = _limit_facts(limits) | {
        "largest_ulp": float(spread.in_ulp.max()),
        "mean_ulp": spread.mean_ulp,
        "doubt": doubt or ("pattern" if within else "size"),
        "notes": [_note(lead)] if lead else _size_leads(measured, spread.stored, contract),
    }
    where = lead.where if lead else Where()
    return Finding("undecided", None, "unexplained_difference", measured | facts, where=where)


def _doubt(spread: Spread) -> str | None:
    """What makes errors that are within the limits look unlike rounding."""
    if spread.hides_small_elements() or spread.is_one_sided():
        return "small_elements"
    return "outlier" if spread.has_outlier() else None


def _pattern(spread: Spread) -> Finding | None:
    difference = spread.difference
    found = gross(difference) or flushed(difference) or relation(difference)
    if not found and not difference.wrong.any():
        # A flushed subnormal is far below the noise of cancellation, so zeros are held to 2 ulp.
        own = CLOSE_ULP * spread.stored.tiny * spread.stored.eps
        found = flushed(spread.difference_within(np.where(spread.actual == 0, own, np.inf)))
    grid = None if found else narrow_grid(difference)
    if grid and grid.cause != spread.limits.format.name:
        return grid
    return found or locate(difference)


def _is_conclusive(pattern: Finding, spread: Spread) -> bool:
    """A small error can have a pattern and be rounding: one sum's error scales a whole row."""
    if pattern.kind == "precision-loss" or pattern.cause == "non-finite":
        return True
    if pattern.cause == "zeros":
        # What was expected may itself be the residue of terms near 1 that cancel exactly.
        residue = spread.limits.each * finest(spread.stored, FLOAT32).eps
        return bool(spread.size.max() > residue)
    if pattern.topic in ("wrong_slices", "wrong_rows") and not pattern.firm:
        return False  # some rows of an ill-conditioned sum are lucky, and the others are not
    return spread.is_beyond_rounding()


def _limit_facts(limits: Limits) -> dict[str, Any]:
    return {"limit_ulp": limits.each, "mean_limit_ulp": limits.mean, "unit": limits.format.name}


def _rounding(limits: Limits, facts: dict[str, Any]) -> Finding:
    resolution = {"resolution": limits.each * limits.format.eps}
    return Finding("rounding", None, "within_ulp", facts | _limit_facts(limits) | resolution)


def _with_figures(finding: Finding, difference: Difference) -> Finding:
    where = finding.where
    if finding.cause is None and finding.kind == "bug":
        where = Where(ranges=extent(difference))
    return replace(finding, facts=figures(difference) | finding.facts, where=where)


def _note(lead: Finding) -> dict[str, Any]:
    return {"finding": "pattern_lead", "lead": {"finding": lead.topic, **lead.facts}}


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
