"""The finding for one pair of arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.finding import Finding, Note, Where
from ..._core.formats import FLOAT32, FORMATS, Format, finest
from ..._precision import Precision
from ..convert import Array
from ..numerics import ulp
from ..windows import Sides, Window
from . import values
from .difference import Difference
from .error_scale import SIGMA_PER_MEAN, SIGMAS, FloatErrors, FloatRuler, Ruler
from .limits import CLOSE_ULP, Limits, all_close, all_equal, any_finite, limits_for
from .location import locate_in
from .relations import relation_in
from .sampling import Census, Excerpt
from .scene import BARELY
from .values import gross

# Operands cut to a format move a product by about 0.3 eps of its norm, 0.7 if truncated. These
# bounds take in a few such products among exact ones, and a deep model of them.
_LEAD_EPS = (0.1, 3.0)
# An element with an error above this share of itself has lost its leading digit.
_SWAMPED = 0.25
# Of Gaussian results, a share 0.8 * noise / _SWAMPED is swamped by cancellation; twice that is
# allowed, for a sharper peak at zero.
_SWAMPED_PER_NOISE = 2 * 0.8 / _SWAMPED
# A mean sign of one half is three errors one way for each one the other way.
_ONE_SIDED = 0.5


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


def _diagnose(survey: "Survey", contract: Precision) -> Finding:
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


def _doubt(survey: "Survey") -> str | None:
    """What makes errors that are within the limits look unlike rounding."""
    if survey.hides_small_elements() or survey.is_one_sided():
        return "small_elements"
    return "outlier" if survey.has_outlier() else None


def _is_conclusive(pattern: Finding, survey: "Survey") -> bool:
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


def wrong_shape(actual_shape: Sequence[int], expected_shape: Sequence[int]) -> Finding:
    facts = {"actual_shape": list(actual_shape), "expected_shape": list(expected_shape)}
    return Finding("bug", "shape", "wrong_shape", facts, firm=True)


def wrong_structure(message: str) -> Finding:
    """`message` is that of a `StructureMismatch`."""
    return Finding("bug", "shape", "wrong_structure", {"mismatch": message}, firm=True)


class Survey:
    def __init__(self, ruler: FloatRuler) -> None:
        self.ruler, self.census = ruler, Census(ruler)
        self.largest_ulp = 0.0
        # Whether some error is too large for rounding even if its whole row has cancelled.
        self.is_beyond_rounding = False
        self._swamped = self._excused = self._too_high = self._too_large = 0
        for window, errors in ruler.windows():
            self._add(window, errors)

    def _add(self, window: Window, errors: FloatErrors) -> None:
        self.census.add(window, errors)
        largest, limits = float(errors.in_ulp.max()), self.ruler.limits
        self.largest_ulp = max(self.largest_ulp, largest)
        if largest > limits.beyond and not self.is_beyond_rounding:
            overall = limits.each * ulp(np.array(self.ruler.typical.overall), limits.format)
            beyond = (errors.in_ulp > limits.beyond) & (errors.error > overall)
            self.is_beyond_rounding = bool((beyond & (errors.ratio > 1)).any())
        if not self.census.wrong.amount:
            self._count_doubts(errors)

    def _count_doubts(self, errors: FloatErrors) -> None:
        error, size, limits = errors.error, errors.size, self.ruler.limits
        if (lost := error > _SWAMPED * size).any():
            resolved = CLOSE_ULP * ulp(size[lost], self.ruler.stored)
            self._swamped += _count(error[lost] > resolved)
        excused = error / errors.own > limits.each * limits.format.eps
        if excused.any():
            actual, expected = errors.actual.real, errors.expected.real
            high, low = excused & (actual > expected), excused & (actual < expected)
            self._excused += _count(excused)
            self._too_high += _count(high) - _count(low)
            for sign, side in ((1, expected > 0), (-1, expected < 0)):
                self._too_large += sign * (_count(high & side) - _count(low & side))

    # What makes errors that are within the limits look unlike rounding

    def hides_small_elements(self) -> bool:
        """Whether more elements have lost their leading digit than cancellation accounts for."""
        return self._swamped > 1 + _SWAMPED_PER_NOISE * self.ruler.noise * self.ruler.sides.size

    def is_one_sided(self) -> bool:
        """Whether the errors that only cancellation excuses share a sign, as noise does not."""
        chance = SIGMAS * math.sqrt(self._excused)
        # An offset gives them one sign, and a wrong factor or a clamp gives them the result's.
        lean = max(abs(self._too_high), abs(self._too_large))
        return lean > max(chance, _ONE_SIDED * self._excused)

    def has_outlier(self) -> bool:
        """Whether an error within the limit is still no tail of the others.

        Only in narrow formats, where the limit is wide enough to hold a lost term of a sum.
        """
        if self.ruler.limits.format.fraction_bits >= FLOAT32.fraction_bits:
            return False
        return self.largest_ulp > CLOSE_ULP + SIGMAS * SIGMA_PER_MEAN * self.ruler.mean_ulp

    # Patterns. What the scene suggests of every element is checked against every element.

    def pattern(self) -> Finding | None:
        scene = self.census.scene
        found = self._gross() or self._flushed() or relation_in(scene)
        if not found and not self.census.wrong.amount and self.ruler.typical.has_subnormals:
            found = values.flushed_in(self._zeros(), self.ruler.sides.shape, self.ruler.stored)
        grid = None if found else self._narrow_grid()
        return found or grid or locate_in(scene)

    def place_above_background(self) -> Finding | None:
        ruler = self.ruler.against_background()
        limit = ruler.background_ulp or 0.0
        # The tail of an error that is everywhere stays under this, and is not worth a pass.
        is_diffuse = self.census.is_sampled and ruler.mean_ulp > ruler.limits.mean
        if self.largest_ulp <= (BARELY if is_diffuse else 1) * limit:
            return None
        return locate_in(Census.of(ruler).scene)

    def _gross(self) -> Finding | None:
        census = self.census
        return values.gross(Excerpt.of(census) if census.is_sampled else census.scene.difference)

    def _flushed(self) -> Finding | None:
        if not values.flushed(self.census.scene.difference):
            return None
        pieces = ((window, errors.difference()) for window, errors in self.ruler.windows())
        return values.flushed_in(pieces, self.ruler.sides.shape, self.ruler.stored)

    def _zeros(self) -> Iterator[tuple[Window, Difference]]:
        """A flushed subnormal is far below the noise of cancellation, so zeros get 2 ulp."""
        own = CLOSE_ULP * self.ruler.stored.tiny * self.ruler.stored.eps
        for window, errors in self.ruler.windows():
            yield window, errors.difference_within(np.where(errors.actual == 0, own, np.inf))

    def _narrow_grid(self) -> Finding | None:
        found = values.narrow_grid(self.census.scene.difference)
        if not found or found.cause == self.ruler.limits.format.name:
            return None
        sides, grid = self.ruler.sides, FORMATS[found.facts["grid"]]
        for window in sides.windows():
            actual, expected = sides.read(window)
            due = np.isfinite(expected)
            if not values.is_on(grid, actual if due.all() else actual[due]):
                return None
        return found


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))
