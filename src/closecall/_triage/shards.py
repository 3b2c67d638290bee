"""Whether the results of a run that was split over several jobs are all there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

_MAX_NAMED = 10
# googletest's and pytest-split's, which both count from 1.
_SHARD = r"(?:Note: This is test shard|\[pytest-split\] Running group) (\d{1,6})(?: of |/)(\d{1,6})"


def shard_in(line: str) -> tuple[int, int] | None:
    found = ("shard" in line or "-split]" in line) and re.match(_SHARD, line)
    return (int(found[1]), int(found[2])) if found else None


def missing_shards(shards: Iterable[tuple[int, int]]) -> Iterator[str]:
    """Each of `shards` is (I, N), with I from 1."""
    seen: defaultdict[int, set[int]] = defaultdict(set)
    for index, parts in shards:
        seen[parts].add(index)
    for parts, indices in seen.items():
        absent = (str(index) for index in range(1, parts + 1) if index not in indices)
        if named := list(islice(absent, _MAX_NAMED)):
            more = ", ..." if next(absent, None) else ""
            noun, verb = ("shards", "are") if named[1:] else ("shard", "is")
            yield f"{noun} {', '.join(named)}{more} of {parts} {verb} missing"
