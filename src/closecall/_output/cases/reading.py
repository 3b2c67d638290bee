"""Read a case's folder, and check all of it."""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

from ..._arrays.convert import Array
from ..._arrays.io import files
from ..._core.errors import InputError, describe
from ..._messages import cases as words
from ..results.outcome import parse_verdict
from . import checksums
from .case import FORMAT, FORMAT_VERSION, MANIFEST, PARTS, SCRIPT, Case, Input, Output
from .packing import unpack

_LFS = b"version https://git-lfs"


def is_case(folder: Path) -> bool:
    """Even one that has lost its manifest, so that the message can say so."""
    return any((folder / name).exists() for name in (MANIFEST, SCRIPT, "observed.safetensors"))


def read_case(folder: Path) -> Case:
    """Raises InputError. The arrays are mapped, and the script is neither read nor run."""
    manifest = _manifest(folder)
    try:
        listed = manifest["files"]
        arrays = {part: _part(folder, part, listed[part]) for part in PARTS if part in listed}
        return _case(manifest, arrays)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or folder} cannot be read ({error.strerror})") from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        _damaged(folder, f"{MANIFEST} does not describe it ({describe(error)})")


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        if not path.is_file():
            _damaged(folder, f"{MANIFEST} is missing")
        manifest = json.loads(path.read_bytes())
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        _damaged(folder, f"{MANIFEST} is not valid JSON ({describe(error)})")
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{folder} is not a saved case: its {MANIFEST} is not closecall's")
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        _damaged(folder, f"{MANIFEST} has no format_version")
    # Before the checksum, which a newer format may work out in another way.
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} is a case of format version {version}, and this release reads up to"
            f" {FORMAT_VERSION}; upgrade closecall"
        )
    if manifest.get("sha256") != checksums.of_manifest(manifest):
        _damaged(folder, f"{MANIFEST} has changed since it was saved")
    return manifest


def _part(folder: Path, part: str, listed: dict[str, Any]) -> dict[str, Array]:
    path = folder / f"{part}.safetensors"
    if not path.is_file():
        _damaged(folder, f"{path.name} is missing")
    if (size := path.stat().st_size) != listed["bytes"]:
        with path.open("rb") as file:
            if file.read(len(_LFS)) == _LFS:
                raise InputError(f"{path} is a Git LFS pointer, not the data; run git lfs pull")
        _damaged(folder, f"{path.name} has {size:,} bytes, and was saved with {listed['bytes']:,}")
    if checksums.of_file(path) != listed["sha256"]:
        _damaged(folder, f"{path.name} has changed since it was saved")
    stored = files.load(path, lambda _: _damaged(folder, f"{path.name} is a pickle")).content
    return {key: unpack(stored[key], dtype) for key, dtype in listed["dtypes"].items()}


def _case(manifest: dict[str, Any], arrays: dict[str, dict[str, Array]]) -> Case:
    verdict = parse_verdict(manifest["verdict"])
    report = [
        (str(label), str(text)) for label, text in (*manifest["report"], *words.origin(manifest))
    ]
    return Case(
        replace(verdict, evidence=verdict.evidence | {"saved_report": report}),
        [Output(each["key"], tuple(each["path"])) for each in manifest["outputs"]],
        arrays,
        list(map(_input, manifest["inputs"])),
        **{
            key: manifest[key] for key in ("limit", "call", "contract", "backend", "device", "test")
        },
    )


def _input(data: dict[str, Any]) -> Input:
    """Fields that a later release has added are left aside."""
    known: dict[str, Any] = {each.name: data[each.name] for each in fields(Input)}
    known |= {key: tuple(item) for key, item in known.items() if isinstance(item, list)}
    return Input(**known)


def _damaged(folder: Path, reason: str) -> NoReturn:
    raise InputError(f"{folder} is a damaged case: {reason}")
