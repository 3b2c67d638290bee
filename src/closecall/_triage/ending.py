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

_KEPT = 4 << 20  # characters, some 50,000 lines
_MAX_LINES = 2000  # that hold a stem, since each takes up to 0.5 ms
_MAX_SPAN = 40  # lines of one passage
_MAX_LINE = 2000  # characters
# Cited: torch.testing's rtol for float16. Programs that pass often print a smaller error, and stop.
_SMALL = 1e-3

_TROUBLE = (
    r"(?<![\w/.-])(?:fail(?!ed to |ures? to )|mismatch|wrong|incorrect|inaccura|inconsisten|unequal"
    r"|unexpected|differ(?:s|ent|ed|ences? (?:found|detected))?\b|disagree|diverge[ds]|discrepan"
    r"|violat|exceed|corrupt|bad\b|broken|abort|crash|panic|fatal|assert|nans?\b|errors?\b|unsuccess"
    r"|too (?:large|big|high|low|many|far)|(?:out of|outside|beyond|above) (?:\w+ )?(?:tol|thresh)"
    r"|(?:not|\w+n't) (?:\w+ )?(?:match|equal|close|pass|agree|correct|within|same|ident|converge)"
    r"|\w*(?:close|equal|match|correct|pass)\w*\W{1,4}(?:false|no)\b|[✗✘✕✖])(?!\w*[/(]|\w*[.-]\w)"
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
        for _, (number, line) in zip(range(_MAX_LINES), self._lines_backwards(), strict=False):
            if on_results and on_results[-1][0] - number > _MAX_SPAN:
                break
            said = said_in(line)
            message = read_labelled(line) if said else None
            if _is_pass(line, message):
                if not on_results:  # what a job prints as it cleans up is full of such words
                    return Passage(number, Sign.PASS, line, [])
                break
            if _is_large(message, line) if message else re.search(_TROUBLE, said.lower()):
                doubts.append((number, line))
                on_results += doubts[-1:] if message or re.search(_ON_RESULTS, line) else []
        if not (doubts := (on_results or doubts[:1])[::-1]):
            return None
        lines = [line for _, line in doubts]
        return Passage(doubts[0][0], Sign.DOUBT, lines[0], [], lines=lines)

    def _lines_backwards(self) -> Iterator[tuple[int, str]]:
        for block, last_line in reversed(self._blocks):
            lower = block.lower()
            if stems := [re.escape(each) for each in _STEMS.split() if each in lower]:
                has_stem = re.compile("|".join(stems)).search
                for back, raw in enumerate(reversed(block.split("\n")[:-1])):
                    if has_stem(raw.lower()):
                        yield last_line - back, unwrapped(raw[:_MAX_LINE]).text


def _is_pass(line: str, message: Message | None) -> bool:
    marker = lines_in(line)[0].marker
    if marker and marker.kind in (MarkerKind.TALLY, MarkerKind.NOT_FAILED):
        return True
    return sign_in(line) is Sign.PASS or bool(not message and re.search(_NO_FAILURES, line))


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
