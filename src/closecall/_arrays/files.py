"""Read the arrays in a file. Nothing here unpickles, so a file cannot run code."""

import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from .._errors import InputError, describe
from .convert import Array

_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_NPY, _ZIP, _LFS = b"\x93NUMPY", b"PK", b"version https://git-lfs"
# torch.save's format from before 1.6 starts with a pickle of this number.
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_SAFETENSORS_DTYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_NO_FLOAT8 = (
    "has an 8-bit dtype, such as float8, whose name NumPy's files do not keep;"
    " save it as .safetensors or .pt"
)


@dataclass(frozen=True)
class Saved:
    """`content` is an array, or a tuple or dict of them; a .pt file may hold any nesting."""

    content: Any
    format: str  # "npy", "npz", "safetensors" or "pt"


def load(path: Path, read_pt: Callable[[Path], Any]) -> Saved:
    """The format is told from the first bytes, since files get renamed.

    Only torch can read a .pt file, and this layer does without it: the caller gives `read_pt`.
    """
    format = _format_of(path)
    readers = {"npy": _read_npy, "npz": _read_npz, "safetensors": _read_safetensors, "pt": read_pt}
    try:
        return Saved(readers[format](path), format)
    except InputError:
        raise
    except Exception as error:  # each reader has a dozen kinds of exception for a damaged file
        raise _damaged(path, error) from error


def position(name: object) -> int | None:
    """The position that a key stands for: "arr_2" as np.savez writes it, or "2"."""
    match = re.fullmatch(r"(?:arr_)?([0-9]+)", str(name))
    return int(match[1]) if match else None


def _format_of(path: Path) -> str:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a file")
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(_ZIP):
            with zipfile.ZipFile(path) as archive:
                return _format_of_archive(path, archive.namelist())
    except FileNotFoundError:
        # np.save and np.savez add their suffix to a name that lacks it.
        near = [name for suffix in _SUFFIXES if Path(name := f"{path}{suffix}").is_file()]
        hint = f"; did you mean {near[0]}?" if near else ""
        raise InputError(f"{path} does not exist{hint}") from None
    except zipfile.BadZipFile as error:
        raise _damaged(path, error) from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error})") from error
    if start.startswith(_NPY):
        return "npy"
    if start.startswith(b"\x80") and _OLD_TORCH in start:
        return "pt"
    # The header's length in 8 bytes, then its JSON.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    raise InputError(f"{path} {_not_arrays(start)}")


def _format_of_archive(path: Path, names: list[str]) -> str:
    if any(name.endswith("/constants.pkl") for name in names):
        raise InputError(f"{path} is a TorchScript program; save the tensors with torch.save")
    if any(name.endswith("/data.pkl") for name in names):
        return "pt"
    if not all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} is a zip archive, but not one from np.savez or torch.save")
    return "npz"


def _not_arrays(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(_LFS):
        return "is a Git LFS pointer, not the data; run git lfs pull"
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return "is compressed; unpack it first"
    if start.startswith(b"\x80"):
        return "looks like a pickle, which can run code; save it with torch.save or np.savez"
    return "is not a file of arrays; closecall reads .npy, .npz, .safetensors and .pt"


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is truncated or damaged ({describe(error)})")


def _read_npy(path: Path) -> Array | tuple[Array, ...]:
    """Several calls of np.save on one open file leave the arrays one after another."""
    arrays = []
    with path.open("rb") as file:
        while file.tell() < path.stat().st_size:
            arrays.append(_read_array(file, str(path)))
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _read_npz(path: Path) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            with archive.open(member) as file:
                arrays[name] = _read_array(file, f"{name!r} in {path}")
    return arrays


def _read_array(file: IO[bytes], name: str) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{name} is a pickled Python object (a dict, None or a ragged list), and a pickle"
                " can run code; save only arrays, as in np.savez(file, x=x, weight=weight)"
            ) from None
        if "'<f1'" in str(error):
            raise InputError(f"{name} {_NO_FLOAT8}") from None
        raise
    # NumPy saves the types of ml_dtypes as bare bytes. Only bfloat16 has two of them.
    if array.dtype == np.dtype("V2"):
        return np.asarray(array.view(ml_dtypes.bfloat16))
    if array.dtype == np.dtype("V1"):
        raise InputError(f"{name} {_NO_FLOAT8}")
    return array


def _read_safetensors(path: Path) -> dict[str, Array]:
    """Sorted by name: the format does not keep the order in which tensors were given."""
    arrays = {}
    # From the raw bytes, since the library's own NumPy loader lacks some narrow types.
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes()), key=lambda e: e[0]):
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(
                f"{name!r} in {path} has the dtype {tensor['dtype']}, which closecall does not know"
            )
        array = np.frombuffer(tensor["data"], _SAFETENSORS_DTYPES[tensor["dtype"]])
        array = array if sys.byteorder == "little" else array.byteswap()
        arrays[name] = array.reshape(tensor["shape"])
    return arrays
