"""One log's runs of a test runner, each checked against the runner's own tally."""

import re
from collections import Counter
from dataclasses import dataclass, field

from .._output.results.entry import TestId
from .matching import match_up
from .message import Message, MessageKind
from .records import FailureRecord

# Failure, in words that name no test that we can read. A passing tally does not outweigh these.
_SURE_SIGN = re.compile(
    r"Process completed with exit code [1-9]|\*\*\*(?:Failed|Exception|Timeout)|INTERNALERROR>"
    r"|^\s*(?:FAIL: |not ok \d+ (?!.*# TODO)|--- FAIL|\[ *FAILED *\])|\bFAILED in \d"
    r"|(?<![\w.])[1-9]\d* (?:tests? )?failed\b"
    r'|"failures": ?\[(?:$|\{)'  # a JSON result in the midst of other text
)
_SIGN = re.compile(
    r"\bFAIL(?:ED|URE)?\b|: Failure$|^(?:\S+\.py )?[.sxE]*F[.sxEF]*(?: +\[ *\d+%\])?$"
)
_HINT = re.compile(r"F|fail|exit code|\*\*\*|not ok|INTERNAL")  # far quicker than both
# Under --tb=line each copy of a message is one test's. A program in a loop prints far more.
_MAX_COPIES = 10_000


@dataclass
class RunTracker:
    log: str
    records: list[FailureRecord] = field(default_factory=list)  # of finished runs
    warnings: list[str] = field(default_factory=list)
    running: TestId | None = None  # googletest names a test before its output
    _current: list[FailureRecord] = field(default_factory=list)
    _copies: Counter[int] = field(default_factory=Counter)
    _has_start: bool = False
    _signs: dict[bool, tuple[str, int]] = field(default_factory=dict)  # by whether they are sure

    def add(self, record: FailureRecord) -> None:
        if record.test is None and record.message:
            self._copies[id(record.message)] += 1  # equal texts share one Message
            if self._copies[id(record.message)] > _MAX_COPIES:
                return
        self._current.append(record)

    def look_for_signs(self, line: str, number: int) -> None:
        if _HINT.search(line):
            if _SURE_SIGN.search(line):
                self.note_sign(line, number, is_sure=True)
            elif _SIGN.search(line):
                self.note_sign(line, number, is_sure=False)

    def note_sign(self, text: str, number: int, is_sure: bool) -> None:
        self._signs.setdefault(is_sure, (" ".join(text.split())[:100], number))

    def start(self) -> None:
        self.finish(None)
        self._has_start = True

    def finish(self, tally: int | None) -> None:
        """End a run. `tally` is the number of failures that its runner counted, if it did."""
        printed, self._current, self._copies = self._current, [], Counter()
        is_whole, was_cut = self._has_start and tally is not None, self._has_start and tally is None
        self._has_start, self.running = False, None
        if tally is not None:
            self._signs.pop(False, None)
            printed = _without_noise(printed, tally, is_whole)
        found = match_up(printed)
        for record in found:
            record.in_whole_run |= is_whole or (tally is not None and tally <= _reported(printed))
        self.records += found
        if was_cut:
            self.warnings.append(f"{self.log} holds a run with no end; it may have more failures")
        if tally and tally > max(len(found), _reported(printed)):
            self._note_unread(tally, len(found), is_whole)

    def close(self) -> None:
        self.finish(None)
        # A name in quotes is a failure only beside a report of one; alone it may be any list.
        if all(each.case == "" and not each.message for each in self.records):
            self.records.clear()
        if not self.records and self._signs:
            text, number = self._signs[max(self._signs)]
            self._add_unread(text, number)

    def _note_unread(self, tally: int, found: int, is_whole: bool) -> None:
        text = f"its runner counts {tally:,} failed, of which {found:,} can be read"
        if is_whole or not self.records:
            self._add_unread(text, None)
        else:  # an excerpt, as people paste them
            self.warnings.append(f"{self.log}: {text}")

    def _add_unread(self, text: str, number: int | None) -> None:
        self.records.append(
            FailureRecord(self.log, number, message=Message(MessageKind.UNREAD, text))
        )


def _reported(printed: list[FailureRecord]) -> int:
    """A runner counts a test again for each subtest, and for an error in its teardown."""
    listed = sum(each.is_listed for each in printed)
    return max(listed, len(printed) - listed)


def _without_noise(printed: list[FailureRecord], tally: int, is_whole: bool) -> list[FailureRecord]:
    """Drop what passing tests printed, and attempts that were run again."""
    named = [each for each in printed if each.test and not each.is_fragment]
    told = sum(each.message is not None and not each.is_listed for each in named)
    if is_whole and told >= tally:
        return named

    def is_noise(each: FailureRecord) -> bool:
        if each.test:
            return each.is_fragment
        return told >= tally and (each.is_fragment or (tally > 0 and not each.has_numbers))

    return [each for each in printed if not is_noise(each)]
