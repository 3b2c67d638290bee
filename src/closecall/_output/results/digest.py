"""What the terminal table and the Markdown page both say, as plain text."""

from collections import Counter
from dataclasses import dataclass

from ..._core.finding import severity
from ..._messages.registry import count
from ..._verdict import Verdict
from .baseline import CHANGE, is_news
from .entry import Entry
from .grouping import members_of
from .outcome import Outcome
from .root_causes import is_swept
from .writing import printable

# Rows of a verdict's report that add nothing to a group's.
_LEFT_OUT = ("contract",)


@dataclass(frozen=True)
class Section:
    """One group, told through its first test."""

    name: str
    confidence: str
    summary: str
    rows: list[tuple[str, str]]  # label and text
    tests: list[str]


@dataclass(frozen=True)
class Digest:
    headline: str
    sections: list[Section]
    fixed: list[str]
    coverage: list[str]  # of a sweep: what passed, and what was not judged


def digest(outcome: Outcome) -> Digest:
    """Against a baseline, only the news."""
    failures = [entry for entry in outcome.entries if entry.is_failure]
    groups = members_of(failures)
    sections = [
        _section(name, members) for name, members in groups.items() if any(map(is_news, members))
    ]
    fixed = [printable(test) for test in outcome.fixed or ()]
    return Digest(_headline(failures, len(groups), outcome), sections, fixed, _coverage(outcome))


def _coverage(outcome: Outcome) -> list[str]:
    if outcome.left_out is None:
        return []
    swept = list(filter(is_swept, outcome.entries))
    ops, passed = len({entry.op for entry in swept}), sum(not entry.is_failure for entry in swept)
    lines = [f"Judged {count(len(swept), 'sample')} of {count(ops, 'op')}; {passed:,} rounding."]
    if reasons := Counter(each["reason"] for each in outcome.left_out):
        told = "; ".join(f"{reason} ({amount:,})" for reason, amount in reasons.most_common())
        lines.append(printable(f"Left out: {told}."))
    if needed := len({(each["op"], each["dtype"]) for each in outcome.overrides or ()}):
        lines.append(
            f"Right, but too noisy for assert_close's default tolerance: {count(needed, 'op')}."
            " --overrides FILE gives theirs."
        )
    return lines


def _headline(failures: list[Entry], groups: int, outcome: Outcome) -> str:
    if not failures:
        verb = "read" if outcome.left_out is None else "run"
        text = f"No failures in what could be {verb}" if outcome.problems else "No failures"
    else:
        kinds = Counter(entry.verdict.kind for entry in failures)
        shares = ", ".join(f"{kinds[kind]:,} {kind}" for kind in sorted(kinds, key=severity))
        text = f"{count(len(failures), 'failure')} in {count(groups, 'group')}: {shares}"
    if outcome.fixed is not None:
        changes = Counter(entry.extras.get(CHANGE) for entry in failures)
        told = ", ".join(f"{changes[each]:,} {each}" for each in ("new", "worse", "changed"))
        text += f". Since the baseline: {told}, {len(outcome.fixed):,} fixed"
    return printable(f"{text}.")


def _section(name: str, members: list[Entry]) -> Section:
    verdict = members[0].verdict
    rows = _rows(verdict)
    if is_swept(first := members[0]):
        given = {"sample": f"{first.test}: {first.extras.get('arguments')}"}
        given["alone"] = str(first.extras.get("command"))
        at = next((at for at, (label, _) in enumerate(rows) if label == "next"), len(rows))
        rows[at:at] = [(label, printable(text)) for label, text in given.items()]
    if log := verdict.evidence.get("log"):
        rows.append(("log", printable(str(log))))
    tests = [_label(entry) for entry in members if is_news(entry)]
    return Section(
        printable(name),
        printable(verdict.confidence or ""),
        printable(verdict.summary),
        rows,
        tests,
    )


def _rows(verdict: Verdict) -> list[tuple[str, str]]:
    try:
        lines = str(verdict).split("\n  ")[2:]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return []  # evidence read from JSON may be another release's; its summary still stands
    rows = (line.partition(":") for line in lines)
    return [
        (printable(label), printable(text.strip()))
        for label, _, text in rows
        if label not in _LEFT_OUT
    ]


def _label(entry: Entry) -> str:
    change = entry.extras.get(CHANGE)
    return printable(f"{entry.test} ({change})" if change else entry.test)
