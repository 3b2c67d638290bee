"""One line on a terminal that says what a long run is doing."""

import shutil
import sys
import time
from typing import Self

# A run that ends within a second needs no word, and nobody reads ten lines a second.
_QUIET_SECONDS, _SECONDS_PER_LINE = 1.0, 0.1


class Progress:
    """Writes to standard error, only if that is a terminal, and wipes its line at the end."""

    def __init__(self) -> None:
        self._stream = sys.stderr if sys.stderr and sys.stderr.isatty() else None
        self._due = time.monotonic() + _QUIET_SECONDS
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write("")

    def show(self, text: str) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SECONDS_PER_LINE
            self._write(f"closecall: {text}"[: shutil.get_terminal_size().columns - 1])

    def _write(self, line: str) -> None:
        if self._stream and (line or self._width):
            self._stream.write(f"\r{line:{self._width}}\r")
            self._stream.flush()
            self._width = len(line)
