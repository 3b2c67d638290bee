"""One line of a log, cleaned of what pasting does to it, and classified."""

import html
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from .message import MessagePart
from .parsers import PARSERS
from .parsers.exceptions import ANY_CLASS, CLASS, CRASH, HINTS
from .runners import Marker, marker_in

# What starts a line of its own in a runner's output, and so shows where lines were joined.
_JOINED = re.compile(
    r"(?<=\S) +(?=(?<!_ )_{3,} \S{1,500}(?: \S{1,100}){0,4} _{3,}|={3,} [a-zA-Z\d][^=]{1,150} ={3,}"
    r"|-{3,} Captured |(?:FAILED|ERROR) (?:\[[\d.]+s\] )?\S{1,300}\.py::|(?:FAIL|ERROR): test"
    r"|Traceback \(most|The above exception was|During handling of the|E {3}|E [\w.]{0,80}Error"
    r"|(?<![,=] )\d{1,9} failed[\w, ]{0,100} in [\d.]+s)"
    r"|(?<=[_=-]{3}) (?=(?:E  |\S{1,300}\.py:\d|Traceback|self = |dtype = |def test))"
)
_JOINED_LENGTH = 250  # a runner's own lines are shorter, or hold nothing of the above

_MARGIN = re.compile(r"\s{0,8}E(?:\s+|$)")
_RAISED = re.compile(rf"assert |{ANY_CLASS}(?:: |$)")
_LOCATION = re.compile(r"\s*\S{1,500}\.py:\d+:(?: (?!\w*Warning)|$)")
# A thousand failures print the same few hundred lines of traceback.
_CACHED_LINES, _CACHED_LENGTH = 4096, 400

_HINTS = {*HINTS, *(word for parser in PARSERS for word in parser.hints)}
_HINT = re.compile("|".join(map(re.escape, sorted(_HINTS))))
_STARTS = {
    part: "|".join(parser.parts[part] for parser in PARSERS if part in parser.parts)
    for part in MessagePart
}
_NUMERICAL = "|".join(f"(?P<{part.name}>{start})" for part, start in _STARTS.items() if start)
_PART_START = re.compile(rf"(?<![\w.])(?P<EXCEPTION>{CLASS}(?::(?!:)|$)|{CRASH})|{_NUMERICAL}")
# The words of a message in a program, a warning or a log of something that was handled.
_NOT_RAISED = re.compile(
    r"^\s*(?:>\s+)?(?:raise|except|with|class|def|if|elif|return|import|from|print|assert|self\.)\b"
    r"|^\s*(?:#|@|[rf]?[\"'])|Warning:|^\W*(?:WARN|INFO|DEBUG)|xfail|skip"
)


def cleaned(line: str) -> list[str]:
    """The lines that were printed, which are several if they were joined or quoted as a string."""
    if "&" in line and re.search("&(?:#10|#xA|lt|gt|quot);", line):
        line = html.unescape(line)
    if "\\n" in line and _is_quoted_message(line):
        line = re.sub(r"(?:\\r)?\\n", "\n", line).replace('\\"', '"')
    if len(line) > _JOINED_LENGTH:
        line = _JOINED.sub("\n", line)
    return [each.rstrip() for each in line.split("\n")]


def _is_quoted_message(line: str) -> bool:
    """As in JSON or a repr, and not a Windows path such as tests\\nn or a test's parameter."""
    return bool(re.search(r"(?:Error|Exception): .{0,300}?\\n(?:\\n|\\r|[A-Z ])|\\nMismatch", line))


class LogLine(NamedTuple):
    text: str  # without pytest's margin
    parts: tuple[tuple[MessagePart | None, str], ...] = ()
    marker: Marker | None = None
    is_marked: bool = False  # by that margin, the E before an exception's text
    is_location: bool = False  # "file.py:12: ...", which ends a frame

    @property
    def may_be_raised(self) -> bool:
        """Whether it is an exception, if it stands where one is due."""
        return bool(_RAISED.match(self.text)) and (self.is_marked or ": " in self.text)


def lines_in(line: str) -> tuple[LogLine, ...]:
    return _parse_cached(line) if len(line) <= _CACHED_LENGTH else _parse_line(line)


def message_line(text: str) -> LogLine:
    """Text that a runner gives as a failure's message, whatever it starts with."""
    parts = tuple(parts_of(text, is_marked=True))
    return LogLine(text, parts if len(parts) > 1 else ((MessagePart.EXCEPTION, text),))


def _parse_line(line: str) -> tuple[LogLine, ...]:
    return tuple(map(_parse_clean_line, cleaned(line)))


_parse_cached = lru_cache(_CACHED_LINES)(_parse_line)


def _parse_clean_line(line: str) -> LogLine:
    if margin := _MARGIN.match(line):
        text = line[margin.end() :]
        return LogLine(text, tuple(parts_of(text, is_marked=True)), is_marked=True)
    if found := marker_in(line):
        return LogLine(line, marker=found)
    is_location = bool(_LOCATION.match(line))
    return LogLine(line, tuple(parts_of(line, is_marked=False)), is_location=is_location)


def parts_of(line: str, is_marked: bool) -> Iterator[tuple[MessagePart | None, str]]:
    """The line cut before each part of a message; the text before the first is of no part."""
    part, start = None, 0
    # Only a line's start says what it is; one of 400 characters is several lines, joined.
    if _HINT.search(line) and (is_marked or not _NOT_RAISED.search(line[:200]) or len(line) > 400):
        for found in _PART_START.finditer(line):
            if found.lastgroup != "EXCEPTION" or _is_raised(found):
                yield part, line[start : found.start()]
                part, start = MessagePart[found.lastgroup or ""], found.start()
    yield part, line[start:]


def _is_raised(found: re.Match[str]) -> bool:
    """Whether this is an exception, and not a word such as "Error:" or a name at a line's end."""
    name, before = found[0].rstrip(":"), found.string[max(found.start() - 40, 0) : found.start()]
    if name in ("Error", "Failed", "Unsupported", "Exception"):
        has_reason = found[0].endswith(":") and found.end() < len(found.string)
        return name != "Error" and has_reason and (name == "Exception" or not before.strip())
    return found[0].endswith(":") or not before.strip() or not re.fullmatch(CLASS, name)
