"""Follow a log line by line, and note each printing of a failure."""

from .._output.results.entry import TestId
from .context import Context
from .drafts import Draft
from .lines import Line, lines_in, message_line
from .message import Message, Stage
from .runners import Landmark, Role
from .runs import Runs
from .sightings import Sighting, agree, worth

# What these sections show has not failed, or is shown elsewhere too.
_QUIET = ("PASSES", "XPASSES", "XFAILURES", "warnings summary", "closecall", "slowest")
_MAX_TRACEBACK = 20_000  # lines; pytest's long style prints each function of a deep stack whole
_MAX_TO_MESSAGE = 5  # lines from a failed test's name to a message that is still its own
_PASTE = 300  # lines that are read whatever they hold: a paste may have lost all that is a cue


class Transcript:
    def __init__(self, log: str, runs: Runs) -> None:
        self._log, self._runs = log, runs
        self._number = 0
        self._context = Context()  # since the last message began
        self._draft: Draft | None = None
        self._draft_context = Context()
        self._open: Sighting | None = None  # the failure that further messages may belong to
        self._open_is_marked = False
        self._last: Sighting | None = None
        self._is_chained = False
        self._is_captured = False
        self._in_traceback = False
        self._section = ""
        self._awake_until = 0

    def is_attentive(self) -> bool:
        """Whether the next line matters even if it holds no cue."""
        return self._draft is not None or self._number < max(self._awake_until, _PASTE)

    def read(self, number: int, raw: str) -> None:
        if number > self._number + 1:
            self._hand_over_context()
            self._context = Context()
        self._number = number
        for line in lines_in(raw):
            if line.landmark:
                self._pass(line.landmark)
            elif not self._section.startswith(_QUIET):
                self._read_text(line)

    def start_test(self, test: TestId) -> None:
        """For JUnit, which says for certain whose text follows."""
        self._pass(Landmark(Role.SECTION, text="FAILURES"))
        self._pass(Landmark(Role.HEADER, test))

    def end(self) -> None:
        """The log has ended. People also name the test after they paste its message."""
        self._end_failure()
        if self._last and not (self._last.test or self._last.context.names):
            self._last.context.names = self._context.names

    def _end_failure(self) -> None:
        self._end_draft()
        self._hand_over_context()
        self._open, self._is_chained, self._is_captured = None, False, False
        self._awake_until = 0

    def _hand_over_context(self) -> None:
        """Under a header, what follows the message is its test's too."""
        if self._open and self._is_headed:
            self._open.context.add(self._context)
            self._context = Context()

    @property
    def _in_report(self) -> bool:
        """Whether the open failure goes on until the runner's next landmark."""
        is_reported = self._is_headed or bool(self._open and self._open_is_marked)
        return is_reported and self._section in ("FAILURES", "ERRORS", "RERUNS")

    @property
    def _is_headed(self) -> bool:
        return bool(self._open and self._open.test and not self._open.is_listed)

    def _pass(self, mark: Landmark) -> None:
        role = mark.role
        self._end_draft()
        self._in_traceback = role is Role.TRACEBACK
        if role in (Role.CHAIN, Role.TRACEBACK):
            self._is_chained |= role is Role.CHAIN
            self._awake_until = max(self._awake_until, self._number + _PASTE)
            self._runs.note_sign("a traceback", self._number, is_sure=False)
        elif role is Role.CAPTURED:
            self._is_captured, self._awake_until = True, self._number + _MAX_TO_MESSAGE
        elif role is Role.FENCE:
            self._section = ""
            if self._open and (self._open.message or not self._open.test):
                self._end_failure()
        elif role is not Role.RULE and not (role is Role.CASE and self._in_report):
            self._end_failure()
            self._begin(mark)

    def _begin(self, mark: Landmark) -> None:
        role = mark.role
        self._context = Context()
        self._runs.running = mark.test if role is Role.RUNNING else None
        if role is Role.START:
            self._section = ""
            self._runs.start()
        elif role is Role.TALLY:
            self._section = ""
            self._runs.finish(mark.count)
        elif role is Role.SECTION:
            self._section = mark.text
        elif role is Role.RUNNING:
            self._last = None
        elif mark.test and (role is Role.FAILED or not self._section.startswith(_QUIET)):
            self._begin_failure(mark)

    def _begin_failure(self, mark: Landmark) -> None:
        is_listed = mark.role is not Role.HEADER
        sighting = Sighting(self._log, self._number, mark.test, is_listed=is_listed)
        sighting.is_stray = self._section == "RERUNS"
        if mark.role is Role.CASE:
            sighting.case = mark.text
        else:
            self._open, self._open_is_marked = sighting, False
            self._awake_until = self._number + (0 if is_listed else _MAX_TRACEBACK)
        self._runs.add(sighting)
        if mark.role is Role.FAILED and mark.text.strip():
            self._read_text(message_line(mark.text))

    def _read_text(self, line: Line) -> None:
        is_after = line.is_location or line.text.lstrip().startswith("self = <")
        if self._draft and (is_after or self._draft.is_full):
            self._end_draft()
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

    def _read_parts(self, line: Line) -> None:
        is_due = self._draft is None and (line.is_marked or self._in_traceback)
        for stage, text in line.parts:
            if is_due and stage is None and text and line.may_be_raised:
                stage = Stage.EXCEPTION
            if stage is not None:
                self._reach(stage, line.is_marked, line.text.lstrip().startswith(text))
            if self._draft:
                self._draft.add(text)
            if stage is None or "closecall: " in text:
                self._context.read_line(text)
        if self._draft:
            self._draft.end_line()
        else:
            self._runs.look_for_signs(line.text, self._number)

    def _reach(self, stage: Stage, is_marked: bool, starts_line: bool) -> None:
        draft = self._draft
        if draft and draft.goes_on_with(stage, self._number) and draft.is_marked >= is_marked:
            draft.stage = stage
            draft.is_stray &= stage is not Stage.COUNTS
            return
        # Within pytest's margin, a second exception is one that the first quotes.
        is_quoted = bool(draft and draft.is_marked and is_marked and self._section == "FAILURES")
        self._end_draft()
        self._is_chained |= is_quoted
        is_stray = stage > Stage.COUNTS or (stage is Stage.EXCEPTION and not starts_line)
        self._draft = Draft(self._number, stage, is_marked, is_stray and not is_marked)
        self._draft_context, self._context = self._context, Context()
        self._in_traceback = False

    def _end_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            return
        context, message = self._draft_context, draft.message()
        context.read_message(draft.text)
        if self._context.judged:
            context.add(Context(judged=self._context.judged))
            context.judged_summary, self._context = self._context.judged_summary, Context()
        if not (self._open and self._takes(self._open, message, draft)):
            self._open = Sighting(
                self._log, draft.line, self._runs.running, is_stray=draft.is_stray
            )
            self._open.message, self._open_is_marked = message, draft.is_marked
            self._open.in_whole_run = self._runs.running is not None
            self._is_captured, self._last = False, self._open
            self._runs.add(self._open)
        self._open.context.add(context)
        self._is_chained = False
        if not self._in_report:
            self._awake_until = 0

    def _takes(self, failure: Sighting, message: Message, draft: Draft) -> bool:
        """Give the message to the open failure, unless it is another's."""
        held = failure.message
        if held is None:
            if failure.is_listed and draft.line > (failure.line or 0) + _MAX_TO_MESSAGE:
                return False
            wins = True
        elif self._is_another(held, message, draft):
            return False
        elif self._in_report and (self._is_captured or self._open_is_marked > draft.is_marked):
            # What the test printed counts only if its exception says nothing, as a worker's does.
            wins = self._is_captured and message.richness > 2 and not held.is_numerical
        elif self._is_chained or self._in_report or (draft.is_marked > self._open_is_marked):
            is_source = draft.is_marked > self._open_is_marked
            if is_source and not (self._in_report or failure.test or agree(held, message)):
                return False
            wins = is_source or _outranks(message, held)
            failure.raised = None if wins else message
        elif failure.test and not draft.is_stray and agree(held, message):
            wins = worth(message) > worth(held)
        else:
            return False
        if wins:
            failure.message = message
        self._open_is_marked |= draft.is_marked
        return True

    def _is_another(self, held: Message, message: Message, draft: Draft) -> bool:
        """A paste may run on from one failure into the next, with no header between."""
        are_raised = draft.is_marked and self._open_is_marked and not self._is_chained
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
