"""One log's runs of a test runner, each checked against the runner's own tally."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from .._output.results.entry import TestId
from .ending import Ending
from .matching import match_up
from .message import Message, MessageKind
from .records import FailureRecord
from .runners import Marker
from .signs import Sign

# Under --tb=line each copy of a message is one test's. A program in a loop prints far more.
_MAX_COPIES = 10_000
_MAX_QUOTED = 100  # characters


@dataclass
class _WholeLog:
    """What the processes of one log share."""

    signs: list[tuple[int, str, bool]] = field(default_factory=list)  # line, text, and if sure
    passed: list[range] = field(default_factory=list)  # the lines of each run with no failure
    programs: list[tuple[int, Marker]] = field(default_factory=list)  # ctest's lines
    branches: list["RunTracker"] = field(default_factory=list)

    def has_passed(self, line: int | None) -> bool:
        return line is not None and any(line in lines for lines in self.passed)


@dataclass
class RunTracker:
    log: str
    records: list[FailureRecord] = field(default_factory=list)  # of finished runs
    warnings: list[str] = field(default_factory=list)
    shards: list[tuple[int, int]] = field(default_factory=list)
    running: TestId | None = None  # googletest names a test before its output
    _current: list[FailureRecord] = field(default_factory=list)
    _copies: Counter[int] = field(default_factory=Counter)
    _has_start: bool = False
    unended: list[int] = field(default_factory=list)  # the line at which each run started
    traceback: int | None = None  # the line of the first since the last tally
    ending: Ending = field(default_factory=Ending)
    _whole: _WholeLog = field(default_factory=_WholeLog)

    def branch(self) -> "RunTracker":
        """For another process that prints into this log."""
        self._whole.branches.append(RunTracker(self.log, _whole=self._whole))
        return self._whole.branches[-1]

    def add(self, record: FailureRecord) -> None:
        if record.test is None and record.message and not record.is_unraised:
            self._copies[id(record.message)] += 1  # equal texts share one Message
            if self._copies[id(record.message)] > _MAX_COPIES:
                return
        self._current.append(record)

    def note_pass(self) -> None:
        """Whatever the running test printed, it has passed."""
        while self.running and self._current and self._current[-1].test is self.running:
            self._current.pop()

    def note_sign(self, text: str, number: int, is_sure: bool) -> None:
        """Of a failure with neither a name nor a figure."""
        self._whole.signs.append((number, text, is_sure))

    def note_traceback(self, number: int) -> None:
        self.traceback = self.traceback or number

    def note_program(self, marker: Marker, number: int) -> None:
        for start, previous in self._whole.programs[-1:]:
            if previous.test == marker.test and not marker.count:
                self._whole.passed.append(range(start, number))
        self._whole.programs.append((number, marker))

    def start_suite(self, number: int) -> None:
        self.unended.append(number)

    def end_suite(self, failures: int, number: int) -> None:
        if self.unended:
            lines = range(self.unended.pop(), number)
            self._whole.passed += [] if failures else [lines]

    def start(self, number: int) -> None:
        self.finish(None)
        self._has_start = True
        self.start_suite(number)

    def finish(self, tally: int | None, number: int = 0) -> None:
        """End a run. `tally` is the number of failures that its runner counted, if it did."""
        printed, self._current, self._copies = self._current, [], Counter()
        is_whole = self._has_start and tally is not None
        self._has_start = False
        if tally is not None:
            self.end_suite(tally, number)
            self.traceback = None
            printed = _without_noise(printed, tally, is_whole)
        found = match_up(printed)
        for record in found:
            record.in_whole_run |= is_whole or (tally is not None and tally <= _reported(printed))
        self.records += found
        if tally and tally > max(len(found), _reported(printed)):
            self._note_unread(tally, len(found), is_whole)

    def close(self) -> None:
        whole, trackers = self._whole, [self, *self._whole.branches]
        for tracker in trackers:
            tracker.finish(None)
        records = [record for tracker in trackers for record in tracker.records]
        self.records = [r for r in records if not (r.is_unraised and whole.has_passed(r.line))]
        self.warnings = [warning for tracker in trackers for warning in tracker.warnings]
        # A name in quotes is a failure only beside a report of one; alone it may be any list.
        if all(each.case == "" and not each.message for each in self.records):
            self.records.clear()
        self._add_programs()
        signs = [each for each in whole.signs if each[2] or not whole.has_passed(each[0])]
        signs += [(n, "a traceback", False) for each in trackers if (n := each.traceback)]
        if signs and not self.records:
            number, text, _ = max(signs, key=lambda each: each[2])
            self._add_unread(text, number)
        if cut := next((each for each in trackers if each.unended), None):
            self._note_cut(cut.unended[-1], cut.running)
        if not self.records:
            self._read_ending()

    def _read_ending(self) -> None:
        last = self.ending.last_word()
        if last and last.sign is Sign.DOUBT:
            if not self._whole.has_passed(last.line):
                message = last.message()
                message.kind = MessageKind.NO_PASS
                self.records.append(FailureRecord(self.log, last.line, None, message))
        elif not (last or self._whole.passed or self.ending.is_empty):
            self.warnings.append(f"{self.log} shows neither a failure nor a pass")

    def _note_cut(self, start: int, running: TestId | None) -> None:
        if self.records:
            self.warnings.append(f"{self.log} holds a run with no end; it may have more failures")
        else:
            # A baseline knows it by this text, and so one shard's does not excuse another's.
            message = Message(MessageKind.CUT_SHORT, self.log)
            self.records.append(FailureRecord(self.log, start, running, message))

    def _add_programs(self) -> None:
        """A program that ctest says has failed is listed, unless its own output tells more."""
        programs = self._whole.programs
        placed = sorted((each for each in self.records if each.line), key=lambda r: r.line or 0)
        lines = [each.line or 0 for each in placed]
        for index, (number, marker) in enumerate(programs):
            if not marker.count:
                continue
            # With -V its output follows its start, and with --output-on-failure its end.
            before, previous = programs[index - 1] if index else (0, None)
            first = number if previous and previous.text else before
            last = programs[index + 1][0] if index + 1 < len(programs) else math.inf
            own = placed[bisect_left(lines, first) : bisect_left(lines, last)]
            if len(own) == 1 and own[0].is_unraised:
                own[0].test = own[0].test or marker.test
            if not own:
                self._add_unread(" ".join(marker.text.split()), number, marker.test)

    def _note_unread(self, tally: int, found: int, is_whole: bool) -> None:
        text = f"its runner counts {tally:,} failed, of which {found:,} can be read"
        if is_whole or not self.records:
            self._add_unread(text, None)
        else:  # an excerpt, as people paste them
            self.warnings.append(f"{self.log}: {text}")

    def _add_unread(self, text: str, number: int | None, test: TestId | None = None) -> None:
        message = Message(MessageKind.UNREAD, text[:_MAX_QUOTED])
        self.records.append(FailureRecord(self.log, number, test, message))


def _reported(printed: list[FailureRecord]) -> int:
    """A runner counts a test again for each subtest, and for an error in its teardown."""
    listed = sum(each.is_listed for each in printed)
    return max(listed, len(printed) - listed)


def _without_noise(printed: list[FailureRecord], tally: int, is_whole: bool) -> list[FailureRecord]:
    """Drop what passing tests printed, and attempts that were run again."""
    if is_whole:
        failed = {each.test.name for each in printed if each.test and not each.is_unraised}
        printed = [r for r in printed if not r.is_unraised or (r.test and r.test.name in failed)]
    named = [each for each in printed if each.test and not each.is_fragment]
    told = sum(each.message is not None and not each.is_listed for each in named)
    if is_whole and told >= tally:
        return named

    def is_noise(each: FailureRecord) -> bool:
        if each.test:
            return each.is_fragment
        return told >= tally and (each.is_fragment or (tally > 0 and not each.has_numbers))

    return [each for each in printed if not is_noise(each)]
