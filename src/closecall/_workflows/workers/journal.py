"""Each reply is written down as it comes, so that an interrupted command resumes."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .processes import Reply

_FOLDER = Path(".closecall_cache")
# A rebuilt kernel library cannot always be seen, and is likely after a night.
_MAX_AGE_SECONDS = 12 * 3600


class Journal:
    """`identity` is all that the results depend on. A run that differs in it starts afresh."""

    def __init__(
        self, command: str, identity: Any, fresh: bool, warn: Callable[[str], None]
    ) -> None:
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self._path = _FOLDER / f"{command}-{name}.jsonl"
        self.replies: dict[str, Reply] = {}
        self._warn, self._has_warned = warn, False
        with suppress(OSError):
            if fresh or time.time() - self._path.stat().st_mtime > _MAX_AGE_SECONDS:
                self._path.unlink()
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # cut short by the interruption
                    key, reply = json.loads(line)
                    self.replies[key] = dict(reply)

    def add(self, key: str, reply: Reply) -> None:
        self.replies[key] = reply
        try:
            if not _FOLDER.is_dir():
                _FOLDER.mkdir(exist_ok=True)
                (_FOLDER / ".gitignore").write_text("*\n")
            with self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps([key, reply])}")  # after a cut line, a new one
        except OSError as error:
            if not self._has_warned:
                reason = f"{_FOLDER} cannot be written ({error.strerror})"
                self._warn(f"{reason}, so this run cannot be resumed")
            self._has_warned = True

    def has_settled(self, key: str, timeout: float) -> bool:
        """A longer timeout is a reason to run again what hung, but not what was in time."""
        if (reply := self.replies.get(key)) is None:
            return False
        return not (reply.get("death", {}).get("hung") and reply["seconds"] < timeout)

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
            if [each.name for each in _FOLDER.iterdir()] == [".gitignore"]:
                (_FOLDER / ".gitignore").unlink()
                _FOLDER.rmdir()
