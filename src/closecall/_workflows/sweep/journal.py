"""Finished samples, written down one by one, so that an interrupted sweep can go on."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .runner import Reply

_FOLDER = Path(".closecall_cache")
# A rebuilt kernel library cannot always be seen, and is likely after a night.
_MAX_AGE_SECONDS = 12 * 3600


class Journal:
    """`identity` is all that the results depend on. A sweep that differs in it starts afresh."""

    def __init__(self, identity: Any, fresh: bool) -> None:
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self._path = _FOLDER / f"sweep-{name}.jsonl"
        self.replies: dict[str, Reply] = {}
        self.trouble: str | None = None  # why nothing can be written down
        with suppress(OSError):
            if fresh or time.time() - self._path.stat().st_mtime > _MAX_AGE_SECONDS:
                self._path.unlink()
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # cut short by the interruption
                    sample, reply = json.loads(line)
                    self.replies[sample] = dict(reply)

    def add(self, sample: str, reply: Reply) -> None:
        self.replies[sample] = reply
        try:
            if not _FOLDER.is_dir():
                _FOLDER.mkdir(exist_ok=True)
                (_FOLDER / ".gitignore").write_text("*\n")
            with self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps([sample, reply])}")  # after a cut line, a new one
        except OSError as error:
            self.trouble = f"{_FOLDER} cannot be written ({error.strerror})"

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
            if [each.name for each in _FOLDER.iterdir()] == [".gitignore"]:
                (_FOLDER / ".gitignore").unlink()
                _FOLDER.rmdir()
