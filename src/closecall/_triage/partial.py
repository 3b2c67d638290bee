"""A message that is gathered line by line."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from .message import Message, MessagePart
from .parsers import read_message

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

    @property
    def is_bare(self) -> bool:
        """Only a largest difference in NumPy's words, which a program may print as it passes."""
        return self.is_fragment and self.part > MessagePart.COUNTS
