"""From a failure that has come back to its verdict."""

import math
import re
import traceback
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .._arrays.convert import to_numpy
from .._arrays.numerics import widen
from .._core.errors import describe
from .._core.finding import Finding, combine, worst
from .._core.thresholds import SAME_SIZE, is_clearly_larger
from .._output.results.entry import Entry
from .._triage.parsers import figures_in
from .._workflows.pair.comparison import Comparison
from .._workflows.pair.judge import in_its_metric
from .protocol import entry_for, undecided
from .rerun.by_hand.checks import checks_behind
from .rerun.failure import Failure, Place, Stack, change_in_one_side, is_upper_bound, line_behind
from .rerun.listener import Check, Listener

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def behind(listener: Listener, failure: Failure, error: BaseException) -> list[Check]:
    """The checks that the failed assertion made, by a library or by hand; or else the differences
    that it looked at."""
    by_line = _by_line(listener.failed, failure.stacks)
    # A line may run the code under test, with comparisons of its own, before it makes the test's.
    checks = [
        check
        for made in by_line
        for check in made
        if (check.places, check.raises) == (made[-1].places, made[-1].raises)
    ]
    bounds = list(filter(is_upper_bound, failure.stacks))
    guesses = [check for made in _by_line(listener.guesses, bounds) for check in made]
    raising = [check for check in checks if check.raises]
    if raising and not all(map(_is_of_a_score, raising)):
        return raising
    by_hand = checks_behind(error, listener)
    # A share of `isclose`, or `approx` of a cosine, says more than the library's part in it does.
    if any(map(_has_figure, by_hand)) or all(map(_is_of_a_score, checks)):
        return by_hand or raising or checks or guesses
    return raising or checks


def _is_of_a_score(check: Check) -> bool:
    """One number that must be 0 or 1, as an error or a similarity."""
    operands = check.comparison.operands if check.comparison else ()
    return _is_of_numbers(check) and any(each.data in (0, 1) for each in operands)


def _has_figure(check: Check) -> bool:
    metric = check.comparison and check.comparison.metric
    return bool(metric and not metric.threshold.is_flag) and not _is_of_numbers(check)


def _is_of_numbers(check: Check) -> bool:
    operands = check.comparison.operands if check.comparison else ()
    return all(math.prod(getattr(each.data, "shape", ())) == 1 for each in operands)


def _by_line(checks: Iterable[Check], stacks: list[Stack]) -> list[list[Check]]:
    found: dict[Place, list[Check]] = {}
    for check in checks:
        if line := next(filter(None, (line_behind(check.places, each) for each in stacks)), None):
            found.setdefault(line, []).append(check)
    return list(found.values())


def judge(checks: list[Check], listener: Listener) -> tuple[Finding, Check | None]:
    """The worst verdict, and the check that has it."""
    if not checks:
        if listener.trouble:
            return undecided("plugin_crashed", reason=listener.trouble), None
        return undecided("no_comparison"), None
    try:
        judged = []
        for check in checks:
            judged.append((check.judge(listener.precision), check))
            if judged[-1][0].kind == "bug":  # there is no worse
                break
    except Exception as error:  # noqa: BLE001 - the original failure must stand
        details = "".join(traceback.format_exception(error))
        return undecided("plugin_crashed", reason=describe(error), traceback=details), checks[0]
    findings = [finding for finding, _ in judged]
    lead = worst(findings, _loosest_first)
    check = next(check for finding, check in judged if finding is lead)
    if lead.passes and listener.trouble:  # the comparison that was missed may have been worse
        return undecided("plugin_crashed", reason=listener.trouble), check
    finding = combine(findings, _loosest_first)  # one assertion has one tolerance
    if finding.tolerance and "op" in check.about:
        finding = finding.with_facts(override=check.about["dtype"])
    if check.comparison:
        with listener.keeping_errors():
            finding = in_its_metric(finding, check.comparison)
    return finding, check


def _loosest_first(finding: Finding) -> float:
    return -finding.tolerance.atol if finding.tolerance else 0.0


def for_first_run(
    finding: Finding, check: Check, first: Failure, again: Failure, other_inputs: list[str]
) -> Finding:
    """The verdict is on the second run. The first may have had a race, or other data."""
    if finding.message_id == "plugin_crashed":
        return finding
    if finding.passes and check.comparison and _one_side_moved(check.comparison, first, again):
        return undecided("came_back_smaller")
    before, now = (figures_in(each.message).get("max_abs") for each in (first, again))
    is_same_text = _ADDRESS.sub("", first.message) == _ADDRESS.sub("", again.message)
    if before is not None and now is not None:
        if before == now and (math.isfinite(before) or not other_inputs):
            return finding
        if finding.passes and not is_same_text and is_clearly_larger(before, now):
            return undecided("came_back_smaller")
    if other_inputs:
        return finding.with_note("other_inputs", names=other_inputs, casts_doubt=finding.passes)
    if is_same_text and repr(first.digests) == repr(again.digests):  # as text, for NaN
        return finding
    return finding.with_note("other_figures", casts_doubt=finding.passes)


def _one_side_moved(comparison: Comparison, first: Failure, again: Failure) -> bool:
    sides = [each.data for each in comparison.operands]
    if not (change := change_in_one_side(first.digests, again.digests, sides)):
        return False
    actual, expected = (widen(to_numpy(each, "a compared value")) for each in sides)
    return change > SAME_SIZE * float(abs(actual - expected).sum())


def entry(test: str, failure: Failure, finding: Finding, check: Check | None = None) -> Entry:
    plain = entry_for(test, failure.message, finding)
    if check is None:
        return plain
    comparison = check.comparison
    used: Any = {"rtol": comparison.rtol, "atol": comparison.atol} if comparison else {}
    about: dict[str, Any] = check.about
    return replace(plain, figures=used | plain.figures, **about)
