"""From inputs to grouped failures."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import IO

from .._core.errors import InputError
from .._core.finding import severity
from .._core.progress import Progress
from .._output.results.baseline import CHANGE
from .._output.results.entry import Entry, FailuresByTest
from .._output.results.exports import overrides
from .._output.results.grouping import SHARED_WITH_CPU, group, mark_shared_with_cpu
from .._output.results.outcome import InputProblem, NotAResult, Outcome, parse_result
from .._output.results.root_causes import with_root_causes
from .decoding import pieces
from .entries import entries_of
from .junit import is_junit, read_junit
from .matching import distinct
from .records import FailureRecord
from .runs import RunTracker
from .shards import missing_shards
from .sources import read_inputs
from .streams import read_text

_RESULT = re.compile(
    r'\s*\{\s*"(?:format_version|failures|passed|groups|audit|problems|fixed)"\s*:'
)


def triage(given: list[str], outcome: Outcome, skip: Collection[Path] = ()) -> list[str]:
    """Fill the outcome, and return warnings. `skip` holds files to leave out of folders."""
    reader = InputReader(problems=outcome.problems)
    reader.read(given, skip)
    earlier = _merged(reader.results)
    with Progress("grouping the failures"):
        inferred = _not_among(entries_of(distinct(reader.records)), earlier)
        entries = earlier + inferred
        marked = mark_shared_with_cpu(entries)
        outcome.entries, outcome.groups = group(
            with_root_causes(list(map(_regrouped, entries, marked)))
        )
    if sweeps := [result.left_out for result in reader.results if result.left_out is not None]:
        by_test = {each["test"]: each for left_out in sweeps for each in left_out}
        outcome.left_out = [by_test[test] for test in sorted(by_test)]
        outcome.overrides = overrides(outcome.entries)
    for result in reader.results:
        outcome.audit += [each for each in result.audit if each not in outcome.audit]
        outcome.problems += result.problems  # so a merged result is no cleaner than its parts
    for missing in missing_shards(result.shard for result in reader.results if result.shard):
        outcome.add_problem(None, f"{missing} from the sweep's results")
    # A job may well triage its own log alone.
    reader.warnings += [f"{missing} from these logs" for missing in missing_shards(reader.shards)]
    return list(dict.fromkeys(reader.warnings))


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
                kept[(*test, copies[test])] = replace(entry, extras=extras)
    return list(kept.values())


def _not_among(inferred: list[Entry], judged: list[Entry]) -> list[Entry]:
    known = FailuresByTest(judged)
    return [
        entry
        for entry in inferred
        if not any(_same_figures(entry, each) for each in known.of(entry.test))
    ]


def _same_figures(first: Entry, second: Entry) -> bool:
    """Other figures are another run's failure, which the earlier verdict does not cover."""
    ours, theirs = first.figures or {}, second.figures or {}
    return all(str(ours[name]) == str(theirs[name]) for name in ours.keys() & theirs.keys())


def _regrouped(before: Entry, marked: Entry) -> Entry:
    """A failure that only now proves to be the CPU's too leaves the group that it came with."""
    is_newly_shared = marked.extras.get(SHARED_WITH_CPU) and not before.extras.get(SHARED_WITH_CPU)
    return replace(marked, group=None) if is_newly_shared else marked


@dataclass
class InputReader:
    records: list[FailureRecord] = field(default_factory=list)
    results: list[Outcome] = field(default_factory=list)  # closecall's own
    problems: list[InputProblem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    shards: list[tuple[int, int]] = field(default_factory=list)  # that the logs say they are

    def read(self, given: list[str], skip: Collection[Path] = ()) -> None:
        read_inputs(given, self._read_log, self._complain, skip)

    def _complain(self, name: str, reason: str) -> None:
        self.problems.append(InputProblem(name, f"{name} {reason}"))

    def _read_log(self, name: str, stream: IO[bytes]) -> None:
        text = pieces(stream)
        head = next(text)
        runs = RunTracker(name)
        try:
            if not head:
                self.warnings.append(f"{name} is empty")
            elif is_junit(head):
                rest = read_junit(name, chain([head], text), runs)
                read_text(name, chain([rest], text), runs)
            elif _RESULT.match(head):
                self._read_result(name, "".join(chain([head], text)), runs)
            else:
                read_text(name, chain([head], text), runs)
        finally:  # what came before any damage still counts
            runs.close()
            self.records += runs.records
            self.warnings += runs.warnings
            self.shards += runs.shards

    def _read_result(self, name: str, text: str, runs: RunTracker) -> None:
        try:
            self.results.append(parse_result(text))
        except NotAResult:
            read_text(name, iter([text]), runs)


def read_result(file: str) -> Outcome:
    """An earlier result, which may be compressed or in UTF-16 as a log may."""
    results: list[Outcome] = []
    reasons: list[str] = []

    def refuse(name: str, reason: str) -> None:
        reasons.append(f"the baseline {name} {reason}")

    read_inputs([file], lambda _, stream: results.append(_parsed(stream)), refuse, ())
    if reasons:
        raise InputError(reasons[0])
    return Outcome([entry for result in results for entry in result.entries])


def _parsed(stream: IO[bytes]) -> Outcome:
    return parse_result("".join(pieces(stream)))
