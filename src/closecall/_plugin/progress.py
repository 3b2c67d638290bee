"""One line on a terminal that says what the wait is for."""

from typing import Self

import pytest


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        is_terminal = reporter is not None and config.get_terminal_writer()._file.isatty()  # noqa: SLF001
        self._writer = config.get_terminal_writer() if is_terminal else None
        self._done: dict[str, int] = {}

    def __enter__(self) -> Self:
        if self._writer:
            self._writer.line()
        return self

    def __exit__(self, *_: object) -> None:
        self._write("")

    def show(self, verb: str, test: str, total: int) -> None:
        done = self._done[verb] = self._done.get(verb, 0) + 1
        self._write(f"closecall: {verb} {done}/{total} (Ctrl-C skips the rest): {test}")

    def _write(self, text: str) -> None:
        if self._writer:
            width = self._writer.fullwidth - 1
            self._writer.write(f"\r{text[:width]:{width}}\r", flush=True)
