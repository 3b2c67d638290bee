"""What is wrong with a comparison that passes: it hides a fault, sees too little, or is flaky."""

from collections import Counter
from typing import Any

import numpy as np

from .._arrays.convert import to_numpy
from .._arrays.numerics import rms, widen
from .._core.finding import Finding
from .._core.formats import FLOAT64, coarsest, format_of
from .._messages.plugin import audit_remark
from .._output.results.entry import Entry
from .._precision import PrecisionSpec
from .._verdict import render
from .._workflows.pair.comparison import Comparison
from .rerun.listener import Check

# Calibrated: too loose if it passes faults this many times larger than a derived tolerance would,
# and checks under a third of the dtype's digits. Four digits are enough even for float64.
_LOOSE_TIMES, _CHECKED_SHARE, _FINE_ENOUGH = 10, 1 / 3, 1e-4
# Calibrated: the chance is a rough estimate, so only a large one is worth a remark.
_FLAKY_CHANCE = 0.05
# Budget: a loop makes the same comparison many times, and the first few speak for it.
_PER_LINE = 3


class Audit:
    """Of one test."""

    def __init__(self, test: str, precision: PrecisionSpec) -> None:
        self._test, self._precision = test, precision
        self.counts: Counter[object] = Counter()  # comparisons examined, by line
        self.entries: dict[object, Entry] = {}  # the first of each flaw on each line

    def examine(self, check: Check) -> None:
        line = *check.places[:2], check.about.get("dtype")
        if self.counts[line] < _PER_LINE and _is_of_floats(check):
            self.counts[line] += 1
            if entry := _remark(self._test, check, self._precision):
                self.entries.setdefault((line, entry.extras["finding"]), entry)


def _is_of_floats(check: Check) -> bool:
    if check.comparison is None:
        return True
    data = [each.data for each in check.comparison.operands]
    return any(isinstance(each, float) or format_of(getattr(each, "dtype", None)) for each in data)


def _remark(test: str, check: Check, precision: PrecisionSpec) -> Entry | None:
    comparison = check.comparison
    found = _looseness(comparison) if comparison else {}
    if found.get("is_identical") and not _may_be_loose(found):
        return None
    finding = check.judge(precision)
    if (flaw := _flaw(finding, found)) is None:
        return None
    place, verdict = check.places[0], render(finding)
    used = {"rtol": comparison.rtol, "atol": comparison.atol} if comparison else {}
    facts = {"finding": flaw, **used, **found, "verdict": verdict.to_dict()}
    extras = {"finding": flaw, "remark": audit_remark(facts), **place._asdict()}
    about: dict[str, Any] = check.about
    return Entry(test, verdict, figures=used, extras=extras, **about)  # type: ignore[arg-type]


def _flaw(finding: Finding, found: dict[str, Any]) -> str | None:
    sides = finding.facts.get("sides", {}).values()
    if finding.is_fault:
        # A quantiser's output against its input, or a mean against 0, is meant to differ.
        return None if any(side["fixed"] for side in sides) else "hides-fault"
    needed = finding.tolerance.detects if finding.tolerance else finding.resolution
    has_digits = finding.kind != "ill-posed" and not finding.has_note("only_zeros")
    if found.get("zeros_pass") and (needed or 0) < 1 and has_digits:
        return "too-loose"
    if (
        finding.passes
        and needed
        and _may_be_loose(found)
        and found["detects"] > _LOOSE_TIMES * needed
    ):
        return "too-loose"
    chance = finding.facts.get("present", {}).get("chance") or 0
    return "flaky" if finding.passes and chance > _FLAKY_CHANCE else None


def _may_be_loose(found: dict[str, Any]) -> bool:
    return "detects" in found and found["detects"] > max(
        found["eps"] ** _CHECKED_SHARE, _FINE_ENOUGH
    )


def _looseness(comparison: Comparison) -> dict[str, Any]:
    actual, expected = (to_numpy(each.data, "a compared value") for each in comparison.operands)
    found: dict[str, Any] = {"is_identical": bool(np.all(actual == expected))}
    sizes = np.abs(widen(expected)).ravel()
    sizes = sizes[np.isfinite(sizes)]
    if comparison.rtol is None or comparison.atol is None or not (typical := rms(sizes)):
        return found
    return found | {
        "eps": coarsest(FLOAT64, format_of(actual.dtype), format_of(expected.dtype)).eps,
        "detects": comparison.rtol + comparison.atol / typical,
        "zeros_pass": bool((sizes <= comparison.atol + comparison.rtol * sizes).all()),
    }
