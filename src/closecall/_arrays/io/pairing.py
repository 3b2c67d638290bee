"""Pair the arrays of two files, and the files of two folders. Nothing doubtful is guessed."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._core.errors import InputError
from ..._core.tree import flatten, label
from .files import Saved, position
from .text import Digits

Key = int | str | None  # None for a file that holds one bare array

# What people keep beside their dumps. Any other file is taken for one, so none is missed silently.
_NOTES = frozenset(
    ".txt .md .rst .log .json .jsonl .yaml .yml .toml .ini .cfg .xml .html .png .jpg .svg .pdf"  # noqa: SIM905
    " .py .pyc .ipynb .sh .mlir .ll .ptx .onnx .vmfb".split()
)
_SYSTEM_FILES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Dump:
    path: Path
    format: str
    leaves: dict[Key, Any]
    digits: Digits | None = None

    @classmethod
    def of(cls, saved: Saved, path: Path) -> "Dump":
        content = saved.content
        if isinstance(content, Mapping):
            places = {position(key): key for key in content}
            if set(places) == set(range(len(content))):
                content = [content[places[place]] for place in range(len(content))]
            elif saved.format == "safetensors":
                content = {key: content[key] for key in sorted(content, key=natural)}
        nested = flatten(content)
        leaves = {label(at): leaf for at, leaf in nested.items()}
        if not leaves:
            raise InputError(f"{path} holds no arrays")
        if len(leaves) < len(nested):
            raise InputError(f"{path} has two entries with one dotted name; rename one of them")
        return cls(path, saved.format, leaves, saved.digits)

    @property
    def is_numbered(self) -> bool:
        return list(self.leaves) in ([None], list(range(len(self.leaves))))

    def name(self, key: Key) -> str:
        return str(self.path) if key is None else f"{key!r} in {self.path}"


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[Key, Key]]  # in the order of the expected file
    missing: list[Key] = field(default_factory=list)
    extra: list[Key] = field(default_factory=list)


def pair_arrays(actual: Dump, expected: Dump) -> Pairing:
    got, due = list(actual.leaves), list(expected.leaves)
    by_name = {str(key): key for key in got}
    pairs = [(by_name[str(key)], key) for key in due if str(key) in by_name]
    if not pairs and len(got) == len(due):
        # A lone array's name may be only what its format demanded.
        if len(got) == 1:
            return Pairing([(got[0], due[0])])
        if actual.is_numbered or expected.is_numbered:
            is_ordered = all(d.is_numbered or d.format != "safetensors" for d in (actual, expected))
            in_order = list(zip(got, due, strict=True))
            return Pairing(in_order if is_ordered else _by_shape(actual, expected))
    if not pairs:
        raise InputError(
            f"{actual.path} holds {_holding(actual)} and {expected.path} holds"
            f" {_holding(expected)}; save the arrays to be compared under the same names"
        )
    paired_got, paired_due = map(set, zip(*pairs, strict=True))
    missing = [key for key in due if key not in paired_due]
    return Pairing(pairs, missing, [key for key in got if key not in paired_got])


def _by_shape(actual: Dump, expected: Dump) -> list[tuple[Key, Key]]:
    got, due = (
        {tuple(getattr(leaf, "shape", ())): key for key, leaf in dump.leaves.items()}
        for dump in (actual, expected)
    )
    if len(got) == len(actual.leaves) and got.keys() == due.keys():
        return [(got[shape], key) for shape, key in due.items()]
    unordered = expected if actual.is_numbered else actual
    raise InputError(
        f"{unordered.path} does not keep the order of its arrays, and their shapes do not settle"
        " it; name them '0', '1', ... in the order of the other file"
    )


def _holding(dump: Dump) -> str:
    amount = len(dump.leaves)
    if dump.is_numbered:
        return f"{amount} unnamed array{'' if amount == 1 else 's'}"
    return listing(list(dump.leaves))


def listing(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if keys[8:] else "")


@dataclass
class FolderContents:
    """Of one folder and those within it. Names are relative to it, with forward slashes."""

    dumps: list[str] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    unreadable: list[OSError] = field(default_factory=list)


def list_dumps(folder: Path) -> FolderContents:
    listing = FolderContents()
    for root, folders, files in os.walk(
        folder, onerror=listing.unreadable.append, followlinks=True
    ):
        here = Path(root)
        above = {each.resolve() for each in (here, *here.parents) if each.is_relative_to(folder)}
        # A link back to a folder above would be followed for ever.
        folders[:] = [n for n in folders if _is_wanted(n) and (here / n).resolve() not in above]
        for path in (here / name for name in files if _is_wanted(name)):
            if path.suffix.lower() in _NOTES:
                listing.skipped.append(path)
            else:
                listing.dumps.append(path.relative_to(folder).as_posix())
    listing.dumps.sort(key=natural)
    listing.skipped.sort()
    return listing


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FILES


def natural(name: object) -> list[tuple[int, str]]:
    """A sort key that puts layer_2 before layer_10."""
    parts = re.split(r"([0-9]{1,18})", str(name))
    return [(int(part) if place % 2 else 0, part) for place, part in enumerate(parts)]


def pair_names(actual: list[str], expected: list[str]) -> dict[str, str]:
    """By name; or by name without the suffix, where that leaves no doubt."""
    shared = set(actual) & set(expected)
    spare = [[name for name in names if name not in shared] for names in (actual, expected)]
    stems = Counter(_stem(name) for names in spare for name in names)
    partners = {_stem(name): name for name in spare[1] if stems[_stem(name)] == 2}
    return {
        name: name if name in shared else partners[_stem(name)]
        for name in actual
        if name in shared or _stem(name) in partners
    }


def _stem(name: str) -> str:
    """The ending of "layer.3" or "q_proj.weight" is part of the name."""
    return re.sub(
        r"\.(npy|npz|safetensors|pth?|pb|csv|tsv|bin|raw|dat)$", "", name, flags=re.IGNORECASE
    )
