"""Where a case goes: a folder that appears whole or not at all, and replaces nothing."""

import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..._core.errors import InputError

Folder = str | os.PathLike[str]

# With its hash and a file's name, this leaves half of the 260 characters of a Windows path.
_MAX_NAME = 80


def check_free(folder: Folder) -> Path:
    """Raise InputError unless a case could be written as `folder`. Nothing is left behind.

    The folder must be new or empty. Missing folders above it are made when the case is written.
    """
    path = _as_path(folder)
    try:
        target = path.resolve()
        if target.exists():
            if not target.is_dir() or any(target.iterdir()):
                raise _taken(path)
            if target == Path.cwd() or os.path.ismount(target):  # a rename cannot stand in for it
                raise InputError(f"a case needs a folder of its own, such as {path / 'case'}")
    except (OSError, ValueError, RuntimeError) as error:
        raise (error if isinstance(error, InputError) else _unwritable(path, error)) from None
    check_writable(target.parent, path)
    return path


def check_writable(folder: Path, given: Path) -> None:
    """Raise InputError unless folders can be made in `folder`, which need not exist yet."""
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        if not nearest.is_dir():
            raise InputError(f"no case can be saved in {given}: {nearest} is a file")
        _new_staging(nearest).rmdir()
    except OSError as error:
        raise _unwritable(given, error) from None


def write_atomically(folder: Path, fill: Callable[[Path], None], numbered: bool = False) -> Path:
    """Have `fill` write a hidden folder, and rename it. If `numbered`, a taken name gets -2, -3."""
    try:
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = _new_staging(target.parent)
        try:
            fill(staging)
            for file in staging.iterdir():
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            if _renamed(staging, target):
                return folder
            if not numbered:
                raise _taken(folder)
            names = (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
            return next(name for name in names if _renamed(staging, name))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise _unwritable(folder, error) from error


def name_for(test: str) -> str:
    """A folder's name for any test id, on any file system. The hash keeps near twins apart."""
    file, _, name = test.partition("::")
    words = re.sub(r"[^A-Za-z0-9_]+", "-", f"{Path(file).stem}-{name}")[:_MAX_NAME].strip("-")
    digest = hashlib.sha256(test.encode("utf-8", "backslashreplace")).hexdigest()
    return f"{words or 'test'}-{digest[:8]}"


def _renamed(staging: Path, target: Path) -> bool:
    """No system renames a folder onto a file, or onto a folder with anything in it."""
    with suppress(OSError):
        target.rmdir()  # Windows does not even replace an empty one
    try:
        staging.rename(target)
    except OSError:
        if os.path.lexists(target):
            return False
        raise
    return True


def _new_staging(parent: Path) -> Path:
    """Not mkdtemp, whose folder only its owner may read."""
    staging = parent / f".closecall-{secrets.token_hex(6)}.tmp"
    staging.mkdir()
    return staging


def _as_path(folder: object) -> Path:
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise InputError(f"save must be the name of a new folder, not {folder!r:.80}")
    return Path(text)


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} already exists, and was left as it is; save the case as a new folder"
    )


def _unwritable(path: Path, error: Exception) -> InputError:
    return InputError(
        f"no case can be saved in {path} ({getattr(error, 'strerror', None) or error})"
    )
