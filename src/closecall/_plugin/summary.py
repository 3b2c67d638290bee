"""The closing summary: failures by cause, worst first, and what the audit found."""

from collections import Counter
from collections.abc import Iterator

from .._core.finding import severity
from .._messages.registry import count, short_path
from .._output.results.entry import Entry
from .._output.results.grouping import members_of
from .._output.results.outcome import Outcome
from .results import Results

_MAX_TESTS = 25  # of one group, or of one finding of the audit; the JSON has them all
_AUDIT_ORDER = ("hides-fault", "too-loose", "flaky")


def lines(outcome: Outcome, audit: Results | None) -> Iterator[str]:
    judged = [
        each for each in outcome.entries if each.verdict.evidence["finding"] != "no_comparison"
    ]
    if judged:
        kinds = Counter(entry.verdict.kind for entry in judged)
        tally = ", ".join(f"{kinds[kind]} {kind}" for kind in sorted(kinds, key=severity))
        yield f"{count(len(judged), 'numerical failure')}: {tally}"
    for name, members in members_of(judged).items():
        yield f"{name} ({len(members)})"
        yield from _first([f"{_name(entry)}: {_gist(entry)}" for entry in members])
    if others := len(outcome.entries) - len(judged):
        yield f"{count(others, 'failure')} not judged: no numerical comparison that closecall knows"
    if audit:
        yield from _audit_lines(audit)
    yield from (f"closecall: {problem.message}" for problem in outcome.problems)


def _name(entry: Entry) -> str:
    return f"{entry.test} {entry.extras.get('subtest', '')}".rstrip()


def _gist(entry: Entry) -> str:
    verdict = entry.verdict
    if verdict and verdict.tolerance and "present" in verdict.evidence:
        return f"use rtol={verdict.tolerance.rtol:.2g}, atol={verdict.tolerance.atol:.2g}"
    return verdict.summary


def _audit_lines(results: Results) -> Iterator[str]:
    found = count(len(results.audit), "finding")
    yield f"audit: {found} in {count(results.audited, 'passing comparison')}"
    if results.not_audited:
        yield (
            f"audit: {count(results.not_audited, 'passing test')} left unfinished;"
            " raise --closecall-audit-seconds or --closecall-memory"
        )
    for finding in _AUDIT_ORDER:
        if entries := [each for each in results.audit if each.extras["finding"] == finding]:
            yield f"{finding} ({len(entries)})"
            yield from _first([_audit_line(entry) for entry in entries])


def _audit_line(entry: Entry) -> str:
    place = f"{short_path(entry.extras['file'])}:{entry.extras['line']}"
    return f"{entry.test} ({place}): {entry.extras['remark']}"


def _first(texts: list[str]) -> Iterator[str]:
    yield from (f"  {text}" for text in texts[:_MAX_TESTS])
    if len(texts) > _MAX_TESTS:
        yield f"  and {len(texts) - _MAX_TESTS:,} more"
