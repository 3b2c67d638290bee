"""Find the few lines of a log that are worth reading.

Python spends microseconds on a line, and a search for a word half a nanosecond on a character.
So the text is searched for cues, and only the lines at or near one are handed on.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from .._core.errors import InputError
from .parsers import PARSERS
from .parsers.labelled import read_labelled
from .signs import FIGURE_CUES, GARBAGE, Sign, sign_in
from .wrappers import unwrapped, without_json

MAX_LINE = 32 << 20  # characters
_LOOK_BACK = 100  # lines: what names a failure stands in the traceback before its message
_NEAR = 80 * _LOOK_BACK  # characters
_NUMBER = re.compile(r"(\d+\.?\d*(?:[eE][-+]?\d+)?)")
_LINGER = 2  # lines: a runner's tally follows its last failure, after a blank line at most

# What runners, exceptions and harnesses print, by its start: a pattern that starts with one fixed,
# rare character is quick to find. A cue in the group "back" brings the lines before it along, as
# far as one in the group "name". So does each cue of a parser.
_RUNNER_CUES = {
    "E": r"RROR|rror (?:rate|at )|(?P<back>rror(?::|$)|xception(?::|$)| +assert )",
    "F": (
        r"(?P<name>AIL: |AILED \S+::)|AILED +\[|ailed(?<=\*Failed)|[.sxE]* *(?:\[ *\d+%|$)"
        r"|(?P<back>AIL|atal Python|ail(?:ed|ure|s)?\b)"
    ),
    "fa": (
        r"iled(?:(?<=\d failed)|(?<=\d tests failed))"
        r"|(?P<back>il(?:ed|s|ure|_accuracy)?\b(?<!\wfail)(?! to )|ult(?<=tion fault)|tal e)"
    ),
    "T": r"imeout \+|est project |(?P<back>raceback \()",
    "N": r"ote: This is test shard|(?P<back>OT OK|MSE)",
    "R": r"unning (?:unittests|tests|group)|(?P<back>MSE \(|esults? (?:differ|don't|\w+ wrong))",
    "*": r"\*\* ",
    "<": "test(?:case|suite) ",
    "(": r"(?P<back>core dumped)",
    "_": r" (?P<name>(?<=__ )\w)?|f32:",
    "`": "``+",
    "=": "==+",
    "-": r"-- (?:closecall|\S+ stdout)",
    "#": r"\[error",
    ",": "test",
    '"': r'test_|failures": ?\[',
    "'": r" (?:\(\d+\) )?panicked",
}
# These are not looked for in the midst of a run of pytest, which counts its own failures.
_HARNESS_CUES = {
    "x": r"it(?:ed with)? (?:code|status)",
    "ismatch": r"(?P<back>\b|e[sd]\b)",
    "rr": r"or: |ors(?<=\d errors)(?<! 0 errors)|(?P<back>ect(?<=ncorrect)\b)",
    "not ": r"ok |(?P<back>match|close|equal|approx|correct)",
    "O": r"(?P<back>utputs? (?:differ|don't|\w+ wrong))",
    "A": "borted",
    "K": "illed",
    "W": r"(?P<back>rong\b)",
    "❌": "(?P<back>)",
}


def _compile_cues() -> dict[str, re.Pattern[str]]:
    """One pattern for each start, since each costs a pass over the text."""
    of_parsers: defaultdict[str, list[str]] = defaultdict(list)
    for cue in sorted({cue for parser in PARSERS for cue in parser.cues}):
        start = next(filter(cue.startswith, _RUNNER_CUES), cue[0])
        of_parsers[start].append(re.escape(cue.removeprefix(start)))
    rests = _RUNNER_CUES | _HARNESS_CUES
    for start, words in of_parsers.items():
        group = f"(?P<message>{'|'.join(words)})"
        rests[start] = f"{rests[start]}|{group}" if start in rests else group
    return {
        start: re.compile(f"{re.escape(start)}(?:{rest})", re.MULTILINE)
        for start, rest in rests.items()
    }


_CUES = _compile_cues()


def candidate_lines(
    pieces: Iterable[str],
    wants_next_line: Callable[[], bool],
    in_pytest: Callable[[], bool] = bool,
    keep: Callable[[str, int], None] = lambda block, last_line: None,
) -> Iterator[tuple[int, str]]:
    """Lines with their numbers: those near a cue, and all for as long as `wants_next_line()`.

    `keep` is given all the text, a block at a time, with the number of the block's last line.
    """
    unread, number, linger = "", 1, 0
    for block in _whole_lines(map(without_json, _whole_lines(pieces))):
        text, position = unread + block, 0
        for cue, looks_back in (*_cues(text, len(unread), in_pytest()), (len(text), True)):
            while position < len(text) and (linger or wants_next_line()) and position <= cue:
                end = text.index("\n", position)
                yield number, text[position:end]
                linger = _LINGER if end >= cue else max(linger - 1, 0)
                position, number = end + 1, number + 1
            if position > cue:
                continue
            start = _line_start(text, cue, position, _LOOK_BACK if looks_back else 0)
            number += text.count("\n", position, start)
            position = start
            if cue < len(text):
                position = text.index("\n", cue) + 1
                lines = text[start : position - 1].split("\n")
                yield from enumerate(lines, number)
                number, linger = number + len(lines), _LINGER
        unread = text[position:]
        keep(block, number + unread.count("\n") - 1)
        if len(unread) > MAX_LINE:
            number, unread = number + unread.count("\n"), ""


def _cues(text: str, start: int, in_pytest: bool) -> list[tuple[int, bool]]:
    skipped = _HARNESS_CUES if in_pytest and "== " not in text else {}  # which its tally holds
    # To find that a character is absent takes a twentieth of the time of a search.
    present = (cue for prefix, cue in _CUES.items() if prefix not in skipped and prefix[0] in text)
    found = (each for cue in present for each in cue.finditer(text, start))
    places = [(each.start(), each.lastgroup) for each in found]
    places += [] if skipped else [(each, "back") for each in _failing_figures(text, start)]
    cues, message = [], math.inf
    for place, group in sorted(places, key=itemgetter(0), reverse=True):
        if group:
            message = math.inf if group == "name" else place
        # Lines are handed on in order, so any cue just before a message must look back for it.
        cues.append((place, message - place < _NEAR))
    return cues[::-1]


def _failing_figures(text: str, start: int) -> Iterator[int]:
    """A place in each line that fails by its figures."""
    lower = text.replace("İ", "I").lower()  # the one letter that would become two
    present = (cue for first, cue in FIGURE_CUES.items() if first in lower)
    end = 0
    harmless: set[object] = set()
    for place in sorted(each.start() for cue in present for each in cue.finditer(lower, start)):
        if place >= end:
            first, end = text.rfind("\n", 0, place) + 1, text.index("\n", place)
            if _fails(unwrapped(text[first:end]).text, harmless):
                yield place


def _fails(line: str, harmless: set[object]) -> bool:
    """An error is within its limit if it was in a line with the same words and order of sizes."""
    parts = _NUMBER.split(line)
    sizes = [0.0, GARBAGE, *map(float, parts[1::2])]
    ranks = {size: rank for rank, size in enumerate(sorted(sizes))}
    form = (*parts[::2], *map(ranks.get, sizes))
    if form in harmless:
        return False
    if sign_in(line) not in (None, Sign.PASS):
        return True
    if not ((message := read_labelled(line)) and message.actual):  # a pair's error is not printed
        harmless.add(form)
    return False


def _line_start(text: str, position: int, earliest: int, lines_back: int) -> int:
    for _ in range(lines_back + 1):
        position = text.rfind("\n", earliest, position)
        if position < 0:
            return earliest
    return position + 1


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    started: list[str] = []
    length = 0
    for piece in pieces:
        end = piece.rfind("\n") + 1
        if end:
            yield "".join((*started, piece[:end]))
            started, length = [], 0
        started.append(piece[end:])
        length += len(piece) - end
        if length > MAX_LINE:
            raise InputError(f"has a line of more than {MAX_LINE >> 20} million characters")
    if length:
        yield "".join((*started, "\n"))
