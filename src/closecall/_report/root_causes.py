"""A sweep's failures, grouped under the fewest primitive ops that account for them."""

from collections import Counter, defaultdict
from dataclasses import replace

from .entry import Entry
from .grouping import PRIMITIVES, SHARED_WITH_CPU, group_name

# In an entry's extras: its primitives that fail when run alone, or None if they were not tried.
SUSPECTS = "suspects"
_KINDS = ("bug", "precision-loss", "error", "unsupported")


def is_swept(entry: Entry) -> bool:
    return PRIMITIVES in entry.extras


def with_root_causes(entries: list[Entry]) -> list[Entry]:
    """A sweep's entries come first and in order, so that any split of it gives one result."""
    swept = sorted(filter(is_swept, entries), key=_order)
    cleared: defaultdict[object, set[str]] = defaultdict(set)
    alike: defaultdict[tuple[object, ...], list[Entry]] = defaultdict(list)
    for entry in swept:
        if not entry.is_failure:
            cleared[_setting(entry)] |= _names(entry, PRIMITIVES)
        elif entry.verdict.kind in _KINDS:
            shared = bool(entry.extras.get(SHARED_WITH_CPU))
            alike[_setting(entry), entry.verdict.kind, shared].append(entry)
    groups: dict[str, str] = {}
    for (setting, *_), failures in alike.items():
        for subject, members in _cover(failures, cleared[setting]).items():
            causes = {entry.verdict.cause for entry in members}
            name = group_name(members[0], subject, causes.pop() if len(causes) == 1 else None)
            groups |= {entry.test: name for entry in members}
    others = [entry for entry in entries if not is_swept(entry)]
    return [replace(entry, group=groups.get(entry.test)) for entry in swept] + others


def _cover(failures: list[Entry], cleared: set[str]) -> dict[str, list[Entry]]:
    """By the name of each root cause.

    A primitive that fails alone is guilty even if other tests pass with it, since many faults
    need a long sum. Where none was tried alone, one that no passing test has is taken. Failing
    that too, the op as a whole is at fault, as when a compiler fuses its parts wrongly.
    """
    guilty = {name for entry in failures for name in _names(entry, SUSPECTS)}

    def candidates(entry: Entry) -> set[str]:
        primitives = _names(entry, PRIMITIVES)
        untried = primitives - cleared if entry.extras.get(SUSPECTS) is None else set()
        return _names(entry, SUSPECTS) or primitives & guilty or untried

    found: defaultdict[str, list[Entry]] = defaultdict(list)
    pending = [(entry, candidates(entry)) for entry in failures]
    while counts := Counter(name for _, names in pending for name in names):
        # A failure with one candidate leaves no choice; after those, the widest cover goes first.
        forced = {name for _, names in pending if len(names) == 1 for name in names}
        best = min(forced or counts, key=lambda name: (-counts[name], name))
        members = [(entry, names) for entry, names in pending if best in names]
        pending = [(entry, names) for entry, names in pending if best not in names]
        rivals = set.intersection(*(names for _, names in members)) - guilty
        ops = {str(entry.op) for entry, _ in members}
        if best in guilty or len(rivals) == 1:
            subject = best
        else:  # nothing tells these apart, and to pick one would be to accuse a sound one
            subject = ops.pop() if len(ops) == 1 else " or ".join(sorted(rivals))
        found[subject] += [entry for entry, _ in members]
    for entry, _ in pending:
        found[str(entry.op)].append(entry)
    return found


def _names(entry: Entry, key: str) -> set[str]:
    names = entry.extras.get(key)
    return set(map(str, names)) if isinstance(names, list) else set()


def _setting(entry: Entry) -> tuple[str, str | None]:
    return entry.test.partition("/")[0], entry.dtype


def _order(entry: Entry) -> list[str]:
    """Sample 9 before sample 10."""
    return [part.zfill(9) if part.isdigit() else part for part in entry.test.split("/")]
