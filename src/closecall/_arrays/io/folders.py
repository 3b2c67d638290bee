"""Pair the dumps in two folders."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

# What people keep beside their dumps. Any other file is taken for one, so none is missed silently.
_NOTES = frozenset(
    ".txt .md .rst .log .json .jsonl .yaml .yml .toml .ini .cfg .xml .html .png .jpg .svg .pdf"  # noqa: SIM905
    " .py .pyc .ipynb .sh .mlir .ll .ptx .onnx .vmfb".split()
)
_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


@dataclass
class Listing:
    """Of one folder and those within it. Names are relative to it, with forward slashes."""

    dumps: list[str] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    unreadable: list[OSError] = field(default_factory=list)


def list_dumps(folder: Path) -> Listing:
    listing = Listing()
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
    return not name.startswith(".") and name not in _LITTER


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
    return re.sub(r"\.(npy|npz|safetensors|pth?|bin|raw|dat)$", "", name, flags=re.IGNORECASE)
