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
            cleared[_setting(entry), _is_backward(entry)] |= _names(entry, PRIMITIVES)
        elif entry.verdict.kind in _KINDS:
            shared = bool(entry.extras.get(SHARED_WITH_CPU))
            alike[_setting(entry), entry.verdict.kind, shared].append(entry)
    groups: dict[str, str] = {}
    for failures in alike.values():
        for subject, members in _cover(failures, cleared).items():
            causes = {entry.verdict.cause for entry in members}
            name = group_name(members[0], subject, causes.pop() if len(causes) == 1 else None)
            groups |= {entry.test: name for entry in members}
    others = [entry for entry in entries if not is_swept(entry)]
    return [replace(entry, group=groups.get(entry.test)) for entry in swept] + others


def _cover(failures: list[Entry], cleared: dict[object, set[str]]) -> dict[str, list[Entry]]:
    """By the name of each root cause. `cleared` has the primitives of the passing tests."""

    def lacking(entry: Entry) -> set[str]:
        return _names(entry, PRIMITIVES) - cleared.get(
            (_setting(entry), _is_backward(entry)), set()
        )

    def convicted(entry: Entry) -> set[str]:
        """Even if other tests pass with it, since many faults need a long sum."""
        primitives = _names(entry, PRIMITIVES)
        is_sole = len(primitives) == 1 and (not _was_tried(entry) or lacking(entry))
        return _names(entry, SUSPECTS) or (primitives if is_sole else set())

    guilty = {name for entry in failures for name in convicted(entry)}

    def candidates(entry: Entry) -> set[str]:
        untried = set() if _was_tried(entry) else lacking(entry)
        return convicted(entry) or _names(entry, PRIMITIVES) & guilty or untried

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
            subject = f"{ops.pop()} as a whole" if len(ops) == 1 else " or ".join(sorted(rivals))
        found[subject] += [entry for entry, _ in members]
    for entry, _ in pending:  # as when a compiler fuses sound parts wrongly
        found[f"{entry.op} as a whole"].append(entry)
    return found


def _names(entry: Entry, key: str) -> set[str]:
    names = entry.extras.get(key)
    return set(map(str, names)) if isinstance(names, list) else set()


def _was_tried(entry: Entry) -> bool:
    return entry.extras.get(SUSPECTS) is not None


def _is_backward(entry: Entry) -> bool:
    """A backward pass runs its forward's primitives, and may pass although they are wrong."""
    return bool(entry.extras.get("backward"))


def _setting(entry: Entry) -> tuple[str, str | None]:
    return entry.test.partition("/")[0], entry.dtype


def _order(entry: Entry) -> list[str]:
    """Sample 9 before sample 10."""
    return [part.zfill(9) if part.isdigit() else part for part in entry.test.split("/")]
