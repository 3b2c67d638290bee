"""All that one line says by itself."""

import re
from functools import lru_cache
from typing import NamedTuple

from .cleaning import cleaned, without_prefix
from .drafts import parts_of
from .message import Stage
from .parsers.exceptions import ANY_CLASS
from .runners import Landmark, landmark

_MARGIN = re.compile(r"\s{0,8}E(?:\s+|$)")
_RAISED = re.compile(rf"assert |{ANY_CLASS}(?:: |$)")
_LOCATION = re.compile(r"\s*+\S{1,500}\.py:\d+:(?: (?!\w*Warning)|$)")
# A thousand failures print the same few hundred lines of traceback.
_REMEMBERED_LINES, _REMEMBERED_LENGTH = 4096, 400


class Line(NamedTuple):
    text: str  # without pytest's margin
    parts: tuple[tuple[Stage | None, str], ...] = ()
    landmark: Landmark | None = None
    is_marked: bool = False  # by that margin, the E before an exception's text
    is_location: bool = False  # "file.py:12: ...", which ends a frame

    @property
    def may_be_raised(self) -> bool:
        """Whether it is an exception, if it stands where one is due."""
        return bool(_RAISED.match(self.text)) and (self.is_marked or ": " in self.text)


def lines_in(raw: str) -> tuple[Line, ...]:
    line = without_prefix(raw)
    return _remembered(line) if len(line) <= _REMEMBERED_LENGTH else _examined(line)


def message_line(text: str) -> Line:
    """Text that a runner gives as a failure's message, whatever it starts with."""
    parts = tuple(parts_of(text, is_marked=True))
    return Line(text, parts if len(parts) > 1 else ((Stage.EXCEPTION, text),))


def _examined(line: str) -> tuple[Line, ...]:
    return tuple(map(_examined_one, cleaned(line)))


_remembered = lru_cache(_REMEMBERED_LINES)(_examined)


def _examined_one(line: str) -> Line:
    if margin := _MARGIN.match(line):
        text = line[margin.end() :]
        return Line(text, tuple(parts_of(text, is_marked=True)), is_marked=True)
    if found := landmark(line):
        return Line(line, landmark=found)
    is_location = bool(_LOCATION.match(line))
    return Line(line, tuple(parts_of(line, is_marked=False)), is_location=is_location)
