"""Where in a log's lines a message starts, and where it ends."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from .message import Message, Stage
from .parsers import HINTS, STAGES, read_message
from .parsers.exceptions import CLASS, CRASH

_NUMERICAL = "|".join(f"(?P<{stage.name}>{words})" for stage, words in STAGES.items())
_HINT = re.compile(HINTS)
_PARTS = re.compile(rf"(?<![\w.])(?P<EXCEPTION>{CLASS}(?::(?!:)|$)|{CRASH})|{_NUMERICAL}")
# The words of a message in a program, a warning or a log of something that was handled.
_NOT_RAISED = re.compile(
    r"^\s*(?:>\s+)?(?:raise|except|with|class|def|if|elif|return|import|from|print|assert|self\.)\b"
    r"|^\s*(?:#|@|[rf]?[\"'])|Warning:|^\W*(?:WARN|INFO|DEBUG)|xfail|skip"
)
_NUMBERS_ONLY = re.compile(r"[-+\d\s.,\[\]ejnaif]*")
_MAX_LINES = 60  # not counting those of arrays; gradcheck's longest message has 25
_MAX_LENGTH = 1 << 18  # four times two arrays of 1,000 complex numbers
# An exception that is no assertion has its numbers at once, or they are another failure's.
_MAX_LINES_TO_NUMBERS = 3

_read = lru_cache(maxsize=64)(read_message)  # a log may repeat one message a million times


@dataclass
class Draft:
    """A message whose end is still to come."""

    line: int
    stage: Stage
    is_marked: bool  # by pytest's E
    is_stray: bool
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

    def goes_on_with(self, stage: Stage, line: int) -> bool:
        if self.stage is not Stage.EXCEPTION:
            return stage > self.stage
        if stage is Stage.EXCEPTION:
            return line == self.line and self._lines == 0  # one wraps the other
        is_near = self._lines <= _MAX_LINES_TO_NUMBERS
        return is_near or self.is_marked or "Assert" in self.parts[0]

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def message(self) -> Message:
        return _read(self.text)


def parts_of(line: str, is_marked: bool) -> Iterator[tuple[Stage | None, str]]:
    """The line cut before each part of a message; the text before the first has no stage."""
    stage, start = None, 0
    # Only a line's start says what it is; one of 400 characters is several lines, joined.
    if _HINT.search(line) and (is_marked or not _NOT_RAISED.search(line[:200]) or len(line) > 400):
        for found in _PARTS.finditer(line):
            if found.lastgroup != "EXCEPTION" or _is_raised(found):
                yield stage, line[start : found.start()]
                stage, start = Stage[found.lastgroup or ""], found.start()
    yield stage, line[start:]


def _is_raised(found: re.Match[str]) -> bool:
    """Whether this is an exception, and not a word such as "Error:" or a name at a line's end."""
    name, before = found[0].rstrip(":"), found.string[max(found.start() - 40, 0) : found.start()]
    if name in ("Error", "Failed", "Unsupported", "Exception"):
        has_reason = found[0].endswith(":") and found.end() < len(found.string)
        return name != "Error" and has_reason and (name == "Exception" or not before.strip())
    return found[0].endswith(":") or not before.strip() or not re.fullmatch(CLASS, name)
