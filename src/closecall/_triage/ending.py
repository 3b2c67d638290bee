"""A log with no failure is clean only if a pass follows whatever leaves one in doubt.

No list holds every way to say that a check failed. So where nothing says that it passed, any word
of trouble counts, and so does an error that is not shown to be allowed.
"""

import re
from collections import deque
from collections.abc import Iterator

from .harness import Passage
from .lines import lines_in
from .message import Message
from .parsers.labelled import read_labelled
from .runners import MarkerKind
from .signs import CHECK, RESULTS, Sign, is_over_limit, said_in, sign_in
from .wrappers import unwrapped

_KEPT = 2 << 20  # characters, some 25,000 lines
_MAX_LINES = 2000  # that hold a stem, since each takes up to 0.5 ms
_MAX_SPAN = 40  # lines of one passage
_MAX_LINE = 2000  # characters
# Cited: torch.testing's rtol for float16. Programs that pass often print a smaller error, and stop.
_SMALL = 1e-3

_COUNTER = r"(?<![\d.+-])[1-9]\d*(?![\d.eE])"
_TROUBLE = (
    r"(?<![\w/.-])(?:fail(?!ed to |ures? to )|mismatch|wrong|incorrect|inaccura|inconsisten|unequal"
    r"|unexpected|differ(?:s|ent|ed|ences? (?:found|detected))?\b|disagree|diverge[ds]|discrepan"
    r"|violat|exceed|corrupt|bad\b|broken|abort|crash|panic|fatal|assert|nans?\b|errors?\b|unsuccess"
    r"|(?:found|detected) (?:\w+ )?err"
    r"|too (?:large|big|high|low|many|far)|(?:out of|outside|beyond|above) (?:\w+ )?(?:tol|thresh)"
    r"|(?:not|\w+n't) (?:\w+ )?(?:match|equal|close|pass|agree|correct|within|same|ident|converge)"
    r"|\w*(?:close|equal|match|correct|pass)\w*\W{1,4}(?:false|no)\b|[✗✘✕✖])(?!\w*[/(]|\w*[.-]\w)"
)
# The next case's pass does not take these back. Only the whole run's does.
_FAULT = r"(?<![\w/.-])(?:fail(?:ed|ure|s)?\b(?! to )|mismatch|incorrect|disagree)(?!\w*[/(=_.-]\w)"
_FAULT_STEMS = "fail mismatch incorrect disagree"
_RUNNERS = (MarkerKind.TALLY, MarkerKind.NOT_FAILED)  # a runner lists whatever else has failed
_WHOLE_RUN = (
    r"(?i)\b(?:all|tests|overall|summary|total)\b"
    r"|^\W*(?:(?:test|result|status)\W+)?(?:pass|ok|success)\w*\W*$"
)
_ON_RESULTS = rf"(?i)\b(?:{CHECK}(?!out)|{RESULTS}\b|toleran)|(?<![\w.])\d+\.\d+(?![.\w])"
_NO_FAILURES = (
    r"(?i)(?<![\w.])(?:0|no) (?:tests? )?(?:fail|mismatch)|\b(?:fail|mismatch)\w*\W{1,4}0(?![.\d])"
    r"|</testsuite|\bexit(?:ed with)? (?:code|status)[ :=]+0\b"
)
# Each line that matters holds one, and they are far quicker to find.
_STEMS = (
    "fail match wrong correct accura consisten equal expect diff err agree diverge discrepan violat"
    " exceed corrupt bad broken abort crash panic fatal assert nan too not n't tol thresh close"
    " delta deviat max rms mse cos pcc snr ulp got ref actual gpu cpu != vs should instead residual"
    " norm ✗ ✘ ✕ ✖ pass ok success accepted skipped exit testsuite ✅ ✓ ✔"
)


class Ending:
    """The end of a log. It is read only if the log holds no failure, so most logs pay nothing."""

    def __init__(self) -> None:
        self._blocks: deque[tuple[str, int]] = deque()
        self._length = 0

    def keep(self, block: str, last_line: int) -> None:
        self._blocks.append((block, last_line))
        self._length += len(block)
        while self._length - len(self._blocks[0][0]) > _KEPT:
            self._length -= len(self._blocks.popleft()[0])

    @property
    def is_empty(self) -> bool:
        return all(block.isspace() for block, _ in self._blocks)

    def last_word(self) -> Passage | None:
        """A pass, or the doubts that no pass follows. None if the log says neither."""
        doubts: list[tuple[int, str]] = []
        on_results: list[tuple[int, str]] = []
        for number, line in self._lines_backwards(_STEMS):
            if on_results and on_results[-1][0] - number > _MAX_SPAN:
                break
            said = said_in(line)
            message = read_labelled(line) if said else None
            if _is_tally(line, message) or sign_in(line) is Sign.PASS:
                if on_results:  # other words of trouble abound in what a job prints as it cleans up
                    break
                is_whole = _is_tally(line, message) or re.search(_WHOLE_RUN, line)
                fault = None if is_whole else self._fault_before(number)
                return fault or Passage(number, Sign.PASS, line, [])
            if _is_large(message, line) if message else re.search(_TROUBLE, said.lower()):
                doubts.append((number, line))
                on_results += doubts[-1:] if message or re.search(_ON_RESULTS, line) else []
        if not (doubts := (on_results or doubts[:1])[::-1]):
            return None
        lines = [line for _, line in doubts]
        return Passage(doubts[0][0], Sign.DOUBT, lines[0], [], lines=lines)

    def _fault_before(self, end: int) -> Passage | None:
        for number, line in self._lines_backwards(f"{_FAULT_STEMS} passed"):
            if number > end:
                continue
            if _is_tally(line, None):
                break
            if re.search(_FAULT, said_in(line).lower()) and sign_in(line) is not Sign.PASS:
                return Passage(number, Sign.DOUBT, line, [], lines=[line])
        return None

    def _lines_backwards(self, stems: str) -> Iterator[tuple[int, str]]:
        """Those that hold a stem. Of lines that differ only in a counter, the last."""
        left, seen = _MAX_LINES, set()
        for block, last_line in reversed(self._blocks):
            lower = block.lower()
            present = [re.escape(each) for each in stems.split() if each in lower]
            has_stem = re.compile("|".join(present)).search
            for back, raw in enumerate(reversed(block.split("\n")[:-1]) if present else ()):
                if not has_stem(raw.lower()):
                    continue
                if (shape := re.sub(_COUNTER, "1", raw[:_MAX_LINE])) not in seen:
                    seen.add(shape)
                    yield last_line - back, unwrapped(raw[:_MAX_LINE]).text
                if not (left := left - 1):
                    return


def _is_tally(line: str, message: Message | None) -> bool:
    marker = lines_in(line)[0].marker
    is_runners = marker and marker.kind in _RUNNERS and not line.startswith("PASSED ")
    return bool(is_runners or (not message and re.search(_NO_FAILURES, line)))


def _is_large(message: Message, line: str) -> bool:
    """Whether the figures of a line may be those of a failure."""
    if re.search(_TROUBLE.replace(r"|errors?\b", ""), said_in(line).lower()):
        return True
    if (is_over := is_over_limit(message, line)) is not None:
        return is_over
    errors = [message.figures[each] for each in ("max_abs", "max_rel") if each in message.figures]
    if "measured" in message.detail:
        measure, value = message.detail.get("measure"), float(message.detail["measured"])
        if measure in ("sqnr", "psnr"):
            value = 10 ** -max(value / 20, 0)
        errors.append(1 - value if measure in ("cosine", "correlation") else abs(value))
    return not (errors and min(errors) <= _SMALL)
