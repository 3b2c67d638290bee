"""Follow a log line by line, and note each printing of a failure."""

from .._output.results.entry import TestId
from .harness import Passage, PassageReader
from .lines import LogLine, message_line
from .message import Message, MessageKind, MessagePart
from .partial import PartialMessage
from .records import FailureContext, FailureRecord, agree, completeness
from .runners import Marker, MarkerKind
from .runs import RunTracker
from .signs import Sign, sign_in

# What these sections show has not failed, or is shown elsewhere too.
_QUIET = ("PASSES", "XPASSES", "XFAILURES", "warnings summary", "closecall", "slowest")
_MAX_TRACEBACK = 20_000  # lines; pytest's long style prints each function of a deep stack whole
_MAX_TO_MESSAGE = 5  # lines from a failed test's name to a message that is still its own
_PASTE = 300  # lines that are read whatever they hold: a paste may have lost all that is a cue


class LogScanner:
    def __init__(self, log: str, runs: RunTracker) -> None:
        self._log, self._runs = log, runs
        self._number = self._gaps = 0
        self._passages = PassageReader(self._add_passage)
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
        self.in_pytest = False  # between its start and its tally

    def wants_next_line(self) -> bool:
        """Whether the next line matters even if it holds no cue."""
        is_open = self._partial is not None or self._passages.is_open
        return is_open or self._number < max(self._read_until, _PASTE)

    def read(
        self, number: int, lines: tuple[LogLine, ...], gaps: int = 0, is_logged: bool = False
    ) -> None:
        """`gaps` counts the times so far that lines were skipped."""
        if gaps > self._gaps:
            self._passages.end()
            self._hand_over_context()
            self._context, self._runs.running = FailureContext(), None
        self._number, self._gaps = number, gaps
        for line in lines:
            if line.marker:
                self._read_marker(line.marker)
            elif self._section.startswith(_QUIET):
                continue
            elif is_logged and not (line.is_marked or self._partial or self._expects_message):
                self._read_text(line._replace(parts=((None, line.text),)))  # it was handled
            else:
                self._read_text(line)

    def start_test(self, test: TestId) -> None:
        """For JUnit, which says for certain whose text follows."""
        self._read_marker(Marker(MarkerKind.SECTION, text="FAILURES"))
        self._read_marker(Marker(MarkerKind.HEADER, test))

    def end(self) -> None:
        """The log has ended. People also name the test after they paste its message."""
        self._passages.end()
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

    @property
    def _expects_message(self) -> bool:
        """Whether this is a traceback, whose lines are a program's text and not its output."""
        return self._in_traceback or (self._is_headed and not self._is_captured)

    def _add_passage(self, passage: Passage, test: TestId | None = None) -> None:
        message, failure = passage.message(), self._open
        test = test or self._runs.running or passage.test
        if failure and self._is_own(failure, passage):
            held = failure.message
            is_vague = held and held.kind in (MessageKind.ASSERTION, MessageKind.UNREAD)
            if (
                (held is None or is_vague)
                if message.is_numerical
                else not (held or failure.is_listed)
            ):
                failure.message = message
        elif test or message.is_numerical:
            record = FailureRecord(self._log, passage.line, test, message, is_unraised=True)
            record.in_whole_run = test is not None
            self._runs.add(record)
        if passage.sign is Sign.SURE or not (test or message.is_numerical):
            self._runs.note_sign(message.headline, passage.line, passage.sign is Sign.SURE)

    def _is_own(self, failure: FailureRecord, passage: Passage) -> bool:
        if self._is_headed:
            return self._is_captured
        is_next = failure.is_listed and passage.line <= (failure.line or 0) + _MAX_TO_MESSAGE
        return is_next and passage.test in (None, failure.test) and failure.message is None

    def _end_passage(self, marker: Marker) -> None:
        kind = marker.kind
        if kind is MarkerKind.RULE:
            self._passages.read(marker.text, self._number, is_one_test=self._is_one_test)
        elif kind is MarkerKind.NOT_FAILED and self._runs.running:
            self._passages.take()
            self._runs.note_pass()
        elif kind is MarkerKind.FAILED and marker.test and not marker.test.file and not self._open:
            if passage := self._passages.take_failed(self._number):  # as googletest names it last
                self._add_passage(passage, passage.test or marker.test)
        else:
            self._passages.end()

    @property
    def _is_one_test(self) -> bool:
        return self._is_captured or self._runs.running is not None

    def _read_marker(self, marker: Marker) -> None:
        kind = marker.kind
        if kind is MarkerKind.NOT_FAILED and self._partial and self._partial.is_bare:
            self._partial = None
        self._end_message()
        self._end_passage(marker)
        self._in_traceback = kind is MarkerKind.TRACEBACK
        if kind in (MarkerKind.CHAIN, MarkerKind.TRACEBACK):
            self._is_chained |= kind is MarkerKind.CHAIN
            self._read_until = max(self._read_until, self._number + _PASTE)
            self._runs.note_traceback(self._number)
        elif kind is MarkerKind.CAPTURED:
            held = self._open and self._open.message
            is_vague = held and held.kind is MessageKind.ASSERTION  # its output may tell more
            self._is_captured = True
            self._read_until = self._number + (_PASTE if is_vague else _MAX_TO_MESSAGE)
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
            self._section, self.in_pytest = "", bool(marker.text)
            self._runs.start(self._number)
        elif kind is MarkerKind.TALLY:
            self._section, self.in_pytest = "", False
            self._runs.finish(marker.count, self._number)
        elif kind is MarkerKind.SUITE_START:
            self._runs.start_suite(self._number)
        elif kind is MarkerKind.SUITE_END:
            self._runs.end_suite(marker.count, self._number)
        elif kind is MarkerKind.PROGRAM:
            self._runs.note_program(marker, self._number)
        elif kind is MarkerKind.SECTION:
            self._section = marker.text
        elif kind is MarkerKind.RUNNING:
            self._last = None
        elif marker.test and (kind is MarkerKind.FAILED or not self._section.startswith(_QUIET)):
            self._begin_failure(marker)

    def _begin_failure(self, marker: Marker) -> None:
        is_listed = marker.kind not in (MarkerKind.HEADER, MarkerKind.OUTPUT)
        self._is_captured = marker.kind is MarkerKind.OUTPUT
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
        if self._partial and self._partial.is_bare and sign_in(line.text) is Sign.PASS:
            self._partial = None
        if self._partial:
            self._partial.end_line()
        elif not (self._expects_message or line.is_marked):
            self._passages.read(line.text, self._number, self._is_one_test)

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
        self._passages.give_way()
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
