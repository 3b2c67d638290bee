"""Follow a log line by line, and note each printing of a failure."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from .._output.results.entry import TestId
from .lines import LogLine, lines_in, message_line
from .message import Message, MessagePart
from .parsers import read_message
from .records import FailureContext, FailureRecord, agree, completeness
from .runners import Marker, MarkerKind
from .runs import RunTracker

# What these sections show has not failed, or is shown elsewhere too.
_QUIET = ("PASSES", "XPASSES", "XFAILURES", "warnings summary", "closecall", "slowest")
_MAX_TRACEBACK = 20_000  # lines; pytest's long style prints each function of a deep stack whole
_MAX_TO_MESSAGE = 5  # lines from a failed test's name to a message that is still its own
_PASTE = 300  # lines that are read whatever they hold: a paste may have lost all that is a cue
_NUMBERS_ONLY = re.compile(r"[-+\d\s.,\[\]ejnaif]*")
_MAX_LINES = 60  # not counting those of arrays; gradcheck's longest message has 25
_MAX_LENGTH = 1 << 18  # four times two arrays of 1,000 complex numbers
# An exception that is no assertion has its numbers at once, or they are another failure's.
_MAX_LINES_TO_NUMBERS = 3

_read = lru_cache(maxsize=64)(read_message)  # a log may repeat one message a million times


@dataclass
class PartialMessage:
    """A message whose end is still to come."""

    line: int
    part: MessagePart
    is_marked: bool  # by pytest's E
    is_fragment: bool
    parts: list[str] = field(default_factory=list)
    _lines: int = 0
    _length: int = 0

    def add(self, text: str) -> None:
        self.parts.append(text[: max(_MAX_LENGTH - self._length, 0)])
        self._length += len(text)

    def end_line(self) -> None:
        self._lines += not _NUMBERS_ONLY.fullmatch(self.parts[-1])
        self.add("\n")

    @property
    def is_full(self) -> bool:
        return self._lines > _MAX_LINES or self._length > _MAX_LENGTH

    def goes_on_with(self, part: MessagePart, line: int) -> bool:
        if self.part is not MessagePart.EXCEPTION:
            return part > self.part
        if part is MessagePart.EXCEPTION:
            return line == self.line and self._lines == 0  # one wraps the other
        is_near = self._lines <= _MAX_LINES_TO_NUMBERS
        return is_near or self.is_marked or "Assert" in self.parts[0]

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def message(self) -> Message:
        return _read(self.text)


class LogScanner:
    def __init__(self, log: str, runs: RunTracker) -> None:
        self._log, self._runs = log, runs
        self._number = 0
        self._context = FailureContext()  # since the last message began
        self._partial: PartialMessage | None = None
        self._partial_context = FailureContext()
        self._open: FailureRecord | None = None  # the failure that further messages may belong to
        self._open_is_marked = False
        self._last: FailureRecord | None = None
        self._is_chained = False
        self._is_captured = False
        self._in_traceback = False
        self._section = ""
        self._read_until = 0

    def wants_next_line(self) -> bool:
        """Whether the next line matters even if it holds no cue."""
        return self._partial is not None or self._number < max(self._read_until, _PASTE)

    def read(self, number: int, raw: str) -> None:
        if number > self._number + 1:
            self._hand_over_context()
            self._context = FailureContext()
        self._number = number
        for line in lines_in(raw):
            if line.marker:
                self._read_marker(line.marker)
            elif not self._section.startswith(_QUIET):
                self._read_text(line)

    def start_test(self, test: TestId) -> None:
        """For JUnit, which says for certain whose text follows."""
        self._read_marker(Marker(MarkerKind.SECTION, text="FAILURES"))
        self._read_marker(Marker(MarkerKind.HEADER, test))

    def end(self) -> None:
        """The log has ended. People also name the test after they paste its message."""
        self._end_failure()
        if self._last and not (self._last.test or self._last.context.names):
            self._last.context.names = self._context.names

    def _end_failure(self) -> None:
        self._end_message()
        self._hand_over_context()
        self._open, self._is_chained, self._is_captured = None, False, False
        self._read_until = 0

    def _hand_over_context(self) -> None:
        """Under a header, what follows the message is its test's too."""
        if self._open and self._is_headed:
            self._open.context.add(self._context)
            self._context = FailureContext()

    @property
    def _in_report(self) -> bool:
        """Whether the open failure goes on until the runner's next marker."""
        is_reported = self._is_headed or bool(self._open and self._open_is_marked)
        return is_reported and self._section in ("FAILURES", "ERRORS", "RERUNS")

    @property
    def _is_headed(self) -> bool:
        return bool(self._open and self._open.test and not self._open.is_listed)

    def _read_marker(self, marker: Marker) -> None:
        kind = marker.kind
        self._end_message()
        self._in_traceback = kind is MarkerKind.TRACEBACK
        if kind in (MarkerKind.CHAIN, MarkerKind.TRACEBACK):
            self._is_chained |= kind is MarkerKind.CHAIN
            self._read_until = max(self._read_until, self._number + _PASTE)
            self._runs.note_sign("a traceback", self._number, is_sure=False)
        elif kind is MarkerKind.CAPTURED:
            self._is_captured, self._read_until = True, self._number + _MAX_TO_MESSAGE
        elif kind is MarkerKind.FENCE:
            self._section = ""
            if self._open and (self._open.message or not self._open.test):
                self._end_failure()
        elif kind is not MarkerKind.RULE and not (kind is MarkerKind.CASE and self._in_report):
            self._end_failure()
            self._begin(marker)

    def _begin(self, marker: Marker) -> None:
        kind = marker.kind
        self._context = FailureContext()
        self._runs.running = marker.test if kind is MarkerKind.RUNNING else None
        if kind is MarkerKind.START:
            self._section = ""
            self._runs.start()
        elif kind is MarkerKind.TALLY:
            self._section = ""
            self._runs.finish(marker.count)
        elif kind is MarkerKind.SECTION:
            self._section = marker.text
        elif kind is MarkerKind.RUNNING:
            self._last = None
        elif marker.test and (kind is MarkerKind.FAILED or not self._section.startswith(_QUIET)):
            self._begin_failure(marker)

    def _begin_failure(self, marker: Marker) -> None:
        is_listed = marker.kind is not MarkerKind.HEADER
        record = FailureRecord(self._log, self._number, marker.test, is_listed=is_listed)
        record.is_fragment = self._section == "RERUNS"
        if marker.kind is MarkerKind.CASE:
            record.case = marker.text
        else:
            self._open, self._open_is_marked = record, False
            self._read_until = self._number + (0 if is_listed else _MAX_TRACEBACK)
        self._runs.add(record)
        if marker.kind is MarkerKind.FAILED and marker.text.strip():
            self._read_text(message_line(marker.text))

    def _read_text(self, line: LogLine) -> None:
        is_after = line.is_location or line.text.lstrip().startswith("self = <")
        if self._partial and (is_after or self._partial.is_full):
            self._end_message()
        if line.is_location and self._section == "FAILURES" and not self._is_headed:
            self._read_one_line_failure(line.text.partition(": ")[2])
        elif line.is_location and (self._in_report or self._open_is_marked):
            self._context.read_line(line.text)
        else:
            self._read_parts(line)

    def _read_one_line_failure(self, message: str) -> None:
        """--tb=line ends each failure so; from pytest 9 on, after its whole message."""
        is_frame = message.startswith("in ")  # of a pasted traceback that lost its header
        if message and not is_frame and not (self._open and self._open_is_marked):
            self._read_parts(message_line(message))
        self._end_failure()
        if is_frame:
            self._context.read_line(message)

    def _read_parts(self, line: LogLine) -> None:
        is_due = self._partial is None and (line.is_marked or self._in_traceback)
        for part, text in line.parts:
            if is_due and part is None and text and line.may_be_raised:
                part = MessagePart.EXCEPTION
            if part is not None:
                self._enter_part(part, line.is_marked, line.text.lstrip().startswith(text))
            if self._partial:
                self._partial.add(text)
            if part is None or "closecall: " in text:
                self._context.read_line(text)
        if self._partial:
            self._partial.end_line()
        else:
            self._runs.look_for_signs(line.text, self._number)

    def _enter_part(self, part: MessagePart, is_marked: bool, starts_line: bool) -> None:
        partial = self._partial
        if partial and partial.goes_on_with(part, self._number) and partial.is_marked >= is_marked:
            partial.part = part
            partial.is_fragment &= part is not MessagePart.COUNTS
            return
        # Within pytest's margin, a second exception is one that the first quotes.
        is_quoted = bool(
            partial and partial.is_marked and is_marked and self._section == "FAILURES"
        )
        self._end_message()
        self._is_chained |= is_quoted
        is_fragment = part > MessagePart.COUNTS or (
            part is MessagePart.EXCEPTION and not starts_line
        )
        self._partial = PartialMessage(self._number, part, is_marked, is_fragment and not is_marked)
        self._partial_context, self._context = self._context, FailureContext()
        self._in_traceback = False

    def _end_message(self) -> None:
        partial, self._partial = self._partial, None
        if partial is None:
            return
        context, message = self._partial_context, partial.message()
        context.read_message(partial.text)
        if self._context.verdict:
            context.verdict = context.verdict or self._context.verdict
            self._context = FailureContext()
        if not (self._open and self._takes(self._open, message, partial)):
            self._open = FailureRecord(
                self._log, partial.line, self._runs.running, is_fragment=partial.is_fragment
            )
            self._open.message, self._open_is_marked = message, partial.is_marked
            self._open.in_whole_run = self._runs.running is not None
            self._is_captured, self._last = False, self._open
            self._runs.add(self._open)
        self._open.context.add(context)
        self._is_chained = False
        if not self._in_report:
            self._read_until = 0

    def _takes(self, failure: FailureRecord, message: Message, partial: PartialMessage) -> bool:
        """Give the message to the open failure, unless it is another's."""
        held = failure.message
        if held is None:
            if failure.is_listed and partial.line > (failure.line or 0) + _MAX_TO_MESSAGE:
                return False
            wins = True
        elif self._is_another(held, message, partial):
            return False
        elif self._in_report and (self._is_captured or self._open_is_marked > partial.is_marked):
            # What the test printed counts only if its exception says nothing, as a worker's does.
            wins = self._is_captured and message.richness > 2 and not held.is_numerical
        elif self._is_chained or self._in_report or (partial.is_marked > self._open_is_marked):
            is_source = partial.is_marked > self._open_is_marked
            if is_source and not (self._in_report or failure.test or agree(held, message)):
                return False
            wins = is_source or _outranks(message, held)
            failure.raised = None if wins else message
        elif failure.test and not partial.is_fragment and agree(held, message):
            wins = completeness(message) > completeness(held)
        else:
            return False
        if wins:
            failure.message = message
        self._open_is_marked |= partial.is_marked
        return True

    def _is_another(self, held: Message, message: Message, partial: PartialMessage) -> bool:
        """A paste may run on from one failure into the next, with no header between."""
        are_raised = partial.is_marked and self._open_is_marked and not self._is_chained
        return are_raised and message.is_numerical and not agree(held, message)


def _outranks(later: Message, earlier: Message) -> bool:
    """In a chain the last exception is the failure, unless it only passes on an earlier one."""
    if "Exception: Caused by " in later.headline:
        return False
    if earlier.is_numerical:
        return later.is_numerical and not (
            agree(earlier, later) and later.richness < earlier.richness
        )
    return later.is_numerical or not agree(earlier, later)
