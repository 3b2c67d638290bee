"""What is new, changed or fixed since an earlier result."""

from dataclasses import replace

from ..._core.finding import severity
from .entry import Entry, FailuresByTest
from .root_causes import is_swept

CHANGE = "change"  # the key in an entry's extras: new, worse, changed or same
_GROWTH = 10  # Calibrated: other random inputs move a test's largest error by a factor of 2 or 3


def against_baseline(entries: list[Entry], earlier: list[Entry]) -> tuple[list[Entry], list[str]]:
    """The entries with each failure's change, and the tests whose failure is gone."""
    known = FailuresByTest(earlier)
    seen: set[int] = set()
    compared = []
    for entry in entries:
        if not entry.is_failure:
            compared.append(entry)
            continue
        before = known.of(entry.test)
        before = [each for each in before if each.test == entry.test] or before
        seen.update(map(id, before))
        compared.append(replace(entry, extras=entry.extras | {CHANGE: _change(entry, before)}))
    gone = (each for each in known if id(each) not in seen)
    return compared, list(dict.fromkeys(each.test for each in gone))


def is_news(entry: Entry) -> bool:
    return entry.extras.get(CHANGE) != "same"


def _change(entry: Entry, before: list[Entry]) -> str:
    if not before:
        return "new"
    kind, cause = entry.verdict.kind, entry.verdict.cause
    alike = [each for each in before if (each.verdict.kind, each.verdict.cause) == (kind, cause)]
    if alike:
        # The kind says nothing of an undecided failure's size, so a new fault could hide in it.
        # A sweep's samples are the same each time, so there any growth is real.
        has_grown = all(_largest(entry) > _GROWTH * _largest(each) > 0 for each in alike)
        return "worse" if (kind == "undecided" or is_swept(entry)) and has_grown else "same"
    is_worse = severity(kind) < min(severity(each.verdict.kind) for each in before)
    return "worse" if is_worse else "changed"


def _largest(entry: Entry) -> float:
    if is_swept(entry):
        size = entry.verdict.evidence.get("relative_error")
        return size if isinstance(size, float) else 0.0
    return (entry.figures or {}).get("max_abs", 0.0)
