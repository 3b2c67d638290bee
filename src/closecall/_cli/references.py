"""Import the function or Module that `file.py:name` names."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .._core.errors import InputError
from .._core.importing import from_file


def split(text: str, option: str = "--reference") -> tuple[Path, str]:
    """At the last colon, so that a drive letter stays with its path."""
    file, _, name = text.rpartition(":")
    if not file or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{option} must look like file.py:name, not '{text}'")
    return Path(file.removesuffix(":")), name  # pytest's habit is file.py::name


def load(
    text: str, option: str = "--reference", imported: dict[Path, ModuleType] | None = None
) -> Callable[..., Any]:
    path, name = split(text, option)
    if not path.is_file():
        reason = "is a folder, not a Python file" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {reason}; {option} takes file.py:name")
    found = from_file(path, name, imported)
    if isinstance(found, type):
        raise InputError(
            f"{name} in {path} is a class; name an instance, as made by `model = {name}(...)`"
        )
    if not callable(found):
        raise InputError(f"{name} in {path} is a {type(found).__name__}, not a function or Module")
    reference: Callable[..., Any] = found
    return reference
