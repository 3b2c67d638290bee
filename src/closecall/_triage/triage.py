"""From inputs to grouped failures."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from .._core.finding import severity
from .._core.progress import Progress
from .._output.results.baseline import CHANGE
from .._output.results.entry import Entry, TestId
from .._output.results.exports import overrides
from .._output.results.grouping import SHARED_WITH_CPU, group, mark_shared_with_cpu
from .._output.results.outcome import Outcome
from .._output.results.root_causes import with_root_causes
from .entries import entries_of
from .merging import distinct
from .reading import Reading


def triage(given: list[str], outcome: Outcome, skip: Collection[Path] = ()) -> list[str]:
    """Fill the outcome, and return warnings. `skip` holds files to leave out of folders."""
    reading = Reading(problems=outcome.problems)
    reading.read(given, skip)
    earlier = _merged(reading.results)
    with Progress("grouping the failures"):
        inferred = _not_among(entries_of(distinct(reading.sightings)), earlier)
        entries = earlier + inferred
        marked = mark_shared_with_cpu(entries)
        outcome.entries, outcome.groups = group(
            with_root_causes(list(map(_regrouped, entries, marked)))
        )
    if sweeps := [result.left_out for result in reading.results if result.left_out is not None]:
        by_test = {each["test"]: each for left_out in sweeps for each in left_out}
        outcome.left_out = [by_test[test] for test in sorted(by_test)]
        outcome.overrides = overrides(outcome.entries)
    for result in reading.results:
        outcome.audit += [each for each in result.audit if each not in outcome.audit]
        outcome.problems += result.problems  # so a merged result is no cleaner than its parts
    return list(dict.fromkeys(reading.warnings))


def _merged(results: list[Outcome]) -> list[Entry]:
    """Each result's entries, less those that an earlier result holds too."""
    kept: dict[tuple[object, ...], Entry] = {}
    for result in results:
        copies: defaultdict[object, int] = defaultdict(int)
        for entry in result.entries:
            test = entry.test, entry.device, entry.dtype, entry.is_failure
            copies[test] += 1  # one test may have several samples in one result
            held = kept.get((*test, copies[test]))
            if held is None or severity(entry.verdict.kind) < severity(held.verdict.kind):
                extras = {key: value for key, value in entry.extras.items() if key != CHANGE}
                kept[*test, copies[test]] = replace(entry, extras=extras)
    return list(kept.values())


def _not_among(inferred: list[Entry], judged: list[Entry]) -> list[Entry]:
    known: defaultdict[str, list[tuple[TestId, Entry]]] = defaultdict(list)
    for entry in judged:
        if entry.is_failure:
            identity = TestId.parse(entry.test)
            known[identity.name].append((identity, entry))

    def is_known(entry: Entry) -> bool:
        identity = TestId.parse(entry.test)
        return any(
            identity.matches(other) and _same_figures(entry, each)
            for other, each in known.get(identity.name, ())
        )

    return [entry for entry in inferred if not is_known(entry)] if known else inferred


def _same_figures(first: Entry, second: Entry) -> bool:
    """Other figures are another run's failure, which the earlier verdict does not cover."""
    ours, theirs = first.figures or {}, second.figures or {}
    return all(str(ours[name]) == str(theirs[name]) for name in ours.keys() & theirs.keys())


def _regrouped(before: Entry, marked: Entry) -> Entry:
    """A failure that only now proves to be the CPU's too leaves the group that it came with."""
    is_newly_shared = marked.extras.get(SHARED_WITH_CPU) and not before.extras.get(SHARED_WITH_CPU)
    return replace(marked, group=None) if is_newly_shared else marked
