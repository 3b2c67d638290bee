"""Writing safely: a file whole or not at all, and a user's text as text."""

import os
import shutil
from pathlib import Path

from ..._core.errors import InputError

STDOUT = "-"  # as a file's name


def printable(text: str) -> str:
    """With nothing that a terminal would obey: no escape, line break or change of direction."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def write_whole(path: Path, text: str) -> None:
    """Raises InputError, and then leaves what the file held before."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(data)
            return
        target = path.resolve()  # so that a link stays a link
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror})") from error
