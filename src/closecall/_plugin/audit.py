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
from .._workflows.pair.judge import in_its_metric
from .rerun.failure import Place, digest, is_mentioned, is_same_statement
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
        self._entries: dict[object, Entry] = {}  # the first of each flaw on each line
        self._asked: Counter[object] = Counter()  # by statement
        self._last: list[Place] = []  # where a library last compared
        self._pairs: dict[object, str] = {}  # of the entries that another check may make needless
        self._seen_whole: set[str] = set()  # pairs that a check with no flaw has compared

    def findings(self) -> list[Entry]:
        """A cosine is blind to a gain, but the next line may check the same arrays for one."""
        entries = self._entries.items()
        return [entry for key, entry in entries if self._pairs.get(key) not in self._seen_whole]

    def has_seen(self, places: list[Place]) -> bool:
        """Of a statement that has just passed, and may hold a comparison by hand."""
        last, self._last = self._last, []
        self._asked[tuple(places[:2])] += 1
        is_librarys = any(is_same_statement(places[0], place) for place in last)
        return is_librarys or self._asked[tuple(places[:2])] > _PER_LINE

    def examine(self, check: Check) -> None:
        line, comparison = (*check.places[:2], check.about.get("dtype")), check.comparison
        metric = comparison and comparison.metric
        # `isclose` may only be a part of a metric, such as a share of mismatches.
        if not metric and (check.raises or not is_mentioned("isclose", *check.places[0])):
            self._last = check.places
        if self.counts[line] < _PER_LINE and _is_of_floats(check):
            self.counts[line] += 1
            entry = _remark(self._test, check, self._precision)
            pair = (
                repr(sorted(digest(x.data) or 0 for x in comparison.operands)) if comparison else ""
            )
            if entry is None:
                self._seen_whole.add(pair)
            elif (key := (line, entry.extras["finding"])) not in self._entries:
                self._entries[key] = entry
                if metric and entry.extras["finding"] == "too-loose":
                    self._pairs[key] = pair


def _is_of_floats(check: Check) -> bool:
    if check.comparison is None:
        return True
    data = [each.data for each in check.comparison.operands]
    return any(isinstance(each, float) or format_of(getattr(each, "dtype", None)) for each in data)


def _remark(test: str, check: Check, precision: PrecisionSpec) -> Entry | None:
    comparison = check.comparison
    found = _looseness(comparison) if comparison else {}
    has_more = comparison is not None and (comparison.metric or comparison.history.buffers)
    if found.get("is_identical") and not _may_be_loose(found) and not has_more:
        return None
    finding = check.judge(precision)
    if comparison:
        finding = in_its_metric(finding, comparison)
    if (flaw := _flaw(finding, found)) is None:
        return None
    place, verdict = check.places[0], render(finding)
    used = {"rtol": comparison.rtol, "atol": comparison.atol} if comparison else {}
    facts = {"finding": flaw, **used, **found, "verdict": verdict.to_dict()}
    extras = {"finding": flaw, "remark": audit_remark(facts), **place._asdict()}
    about: dict[str, Any] = check.about
    return Entry(test, verdict, figures=used, extras=extras, **about)  # type: ignore[arg-type]


def _flaw(finding: Finding, found: dict[str, Any]) -> str | None:
    sides, metric = finding.facts.get("sides", {}).values(), finding.facts.get("metric")
    if finding.is_fault:
        # A quantiser's output against its input, or a mean against 0, is meant to differ.
        if not any(side["fixed"] for side in sides) and finding.message_id != "quantised":
            return "hides-fault"
        return "too-loose" if metric and _is_blind(metric) else None
    if metric:
        return _flaw_of_metric(finding, metric, found["eps"])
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


def _flaw_of_metric(finding: Finding, metric: dict[str, Any], eps: float) -> str | None:
    if _is_blind(metric):
        return "too-loose"
    if not finding.passes:
        return None
    if metric.get("is_flaky"):
        return "flaky"
    detects, bound = metric.get("passes", {}).get("noise", 0), metric.get("bound")
    derived = finding.tolerance.detects if finding.tolerance else None
    levels = [derived, bound["passes"].get("noise") if bound else None]
    needed = min(filter(None, levels), default=None)
    is_loose = _may_be_loose({"detects": detects, "eps": eps})
    return "too-loose" if is_loose and needed and detects > _LOOSE_TIMES * needed else None


def _is_blind(metric: dict[str, Any]) -> bool:
    passes = metric.get("passes", {})
    return bool(metric.get("blind_to") or passes.get("zeros") or passes.get("elements"))


def _may_be_loose(found: dict[str, Any]) -> bool:
    return "detects" in found and found["detects"] > max(
        found["eps"] ** _CHECKED_SHARE, _FINE_ENOUGH
    )


def _looseness(comparison: Comparison) -> dict[str, Any]:
    actual, expected = (to_numpy(each.data, "a compared value") for each in comparison.operands)
    found: dict[str, Any] = {
        "is_identical": bool(np.all(actual == expected)),
        "eps": coarsest(FLOAT64, format_of(actual.dtype), format_of(expected.dtype)).eps,
    }
    sizes = np.abs(widen(expected)).ravel()
    sizes = sizes[np.isfinite(sizes)]
    if comparison.rtol is None or comparison.atol is None or not (typical := rms(sizes)):
        return found
    return found | {
        "detects": comparison.rtol + comparison.atol / typical,
        "zeros_pass": bool((sizes <= comparison.atol + comparison.rtol * sizes).all()),
    }
