"""Write a case's folder."""

import json
import platform
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import safetensors.numpy

from ..._core.errors import InputError, describe
from ..._core.finding import Finding
from ..._messages.registry import short_path
from ..._messages.report import rows
from ..._verdict import Verdict, plain
from . import checksums
from .case import FORMAT, FORMAT_VERSION, MANIFEST, PARTS, SCRIPT, Case
from .packing import pack
from .placing import place

_PACKAGES = ("closecall", "numpy", "ml_dtypes", "safetensors")
# Their versions are kept if they were in use: by module, with the name of its distribution.
_UNDER_TEST = {
    **{name: name for name in ("torch", "triton", "jax", "onnxruntime", "transformers")},
    "iree.compiler": "iree-base-compiler",
    "iree.runtime": "iree-base-runtime",
}


def write_case(
    folder: Path, case: Case, script: Callable[[Path], str], numbered: bool = False
) -> Path:
    """`script` is given a folder that already holds the arrays, so that it can try itself out."""

    def fill(draft: Path) -> None:
        (draft / MANIFEST).touch()
        files = {part: _write_part(draft, case, part) for part in PARTS if case.part(part)}
        (draft / SCRIPT).write_bytes(script(draft).encode())
        manifest = _manifest(case, files)
        manifest["sha256"] = checksums.of_manifest(manifest)
        (draft / MANIFEST).write_bytes(f"{json.dumps(manifest, indent=2)}\n".encode())

    return place(folder, fill, numbered)


def noting_the_place(finding: Finding, save: Callable[[], Path]) -> Finding:
    """The finding with where `save` put its case, or with why it could not."""
    try:
        return finding.with_facts(saved_case=str(save()))
    except Exception as error:  # noqa: BLE001 - a full disk must not cost the verdict
        reason = str(error) if isinstance(error, InputError) else describe(error)
        return finding.with_facts(save_error=reason)


def shareable(verdict: Verdict) -> Verdict:
    """Without the folders of this machine, since a case is written to be sent away."""
    where = verdict.where and replace(verdict.where, **_without_folders(asdict(verdict.where)))
    return replace(verdict, where=where, evidence=_without_folders(verdict.evidence))


def shareable_path(file: str) -> str:
    path = Path(short_path(file))
    return path.name if path.is_absolute() else path.as_posix()


def _without_folders(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_without_folders, item))
    if not isinstance(item, dict):
        return item
    return {
        key: shareable_path(each) if key == "file" and each else _without_folders(each)
        for key, each in item.items()
        if key not in ("traceback", "saved_case", "save_error")
    }


def _write_part(draft: Path, case: Case, part: str) -> dict[str, Any]:
    arrays, path = case.part(part), draft / f"{part}.safetensors"
    try:
        safetensors.numpy.save_file({key: pack(array) for key, array in arrays.items()}, path)
    except safetensors.SafetensorError as error:  # as which it reports a full disk
        raise OSError(str(error)) from error
    shutil.copymode(draft / MANIFEST, path)  # safetensors may leave it to its owner alone
    return {
        "bytes": path.stat().st_size,
        "sha256": checksums.of_file(path),
        "dtypes": {key: array.dtype.name for key, array in arrays.items()},
    }


def _manifest(case: Case, files: dict[str, Any]) -> dict[str, Any]:
    verdict = shareable(case.verdict)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "verdict": verdict.to_dict(),
        # In words, since a later release may not know this one's evidence.
        "report": [[label, text] for label, text in rows(asdict(verdict)) if text],
        "contract": case.contract,
        "backend": case.backend,
        "device": case.device,
        "test": case.test,
        "versions": _versions(),
        "call": case.call,
        "inputs": list(map(asdict, case.inputs)),
        "outputs": list(map(asdict, case.outputs)),
        "limit": case.limit,
        "files": files,
    }
    # Through text, so that the checksum is of what a reader will see.
    return dict(json.loads(json.dumps(plain(manifest), default=str)))


def _versions() -> dict[str, str | None]:
    def of(name: str) -> str | None:
        # The module's own comes first: PyTorch's metadata may lack the build, such as +cu130.
        if own := getattr(sys.modules.get(name), "__version__", None):
            return str(own)
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    used = [name for module, name in _UNDER_TEST.items() if module in sys.modules]
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{name: of(name) for name in (*_PACKAGES, *used)},
    }
