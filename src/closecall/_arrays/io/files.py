"""Map the arrays in a file. Nothing here unpickles, so a file cannot run code."""

import errno
import json
import math
import re
import shutil
import stat
import struct
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from ..._core.errors import InputError, describe
from ..convert import Array, dtype_named, unpacked_float4
from ..windows import FileMapping
from . import text
from .raw import Raw

_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
# A file with one of these names is never raw bytes, however damaged it is.
_NOT_RAW = (*_SUFFIXES, ".gz", ".bz2", ".xz", ".zst", ".zip", ".pkl", *text.SUFFIXES)
_NPY, _ZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
LFS_POINTER = b"version https://git-lfs"
# torch.save's format from before 1.6 starts with a pickle of this number.
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# Bytes: the weights of a 30-billion-parameter model in 16 bits.
MAX_UNPACKED = 64 << 30
_BUFFER = 1 << 20
# NumPy itself refuses a header above 10,000 bytes.
_MAX_HEADER = 1 << 14
# These are no fault of the file.
_SYSTEM_ERRORS = (errno.ENOSPC, errno.ENOMEM, errno.EMFILE, errno.ENODEV)
_NO_FLOAT8 = (
    "has an 8-bit dtype, such as float8, whose name NumPy's files do not keep;"
    " save it as .safetensors or .pt, or give closecall compare its --dtype"
)


@dataclass(frozen=True)
class Saved:
    """`content` is an array, or a tuple or dict of them; a .pt file may hold any nesting."""

    content: Any
    format: str  # "npy", "npz", "safetensors", "pt", "onnx", "text" or "raw"
    digits: text.Digits | None = None  # of text whose numbers may have been rounded


def load(
    path: Path, read_pt: Callable[[Path], Any], raw: Raw | None = None, may_be_text: bool = False
) -> Saved:
    """The format is told from the first bytes, since files get renamed; or else from the suffix.

    Only torch can read a .pt file, and this layer does without it: the caller gives `read_pt`.
    With `raw`, a file in no known format is taken as raw bytes.
    """
    may_be_raw = raw is not None and path.suffix.lower() not in _NOT_RAW
    format = _format_of(path, may_be_raw, may_be_text)
    readers = {
        "npy": _read_npy,
        "npz": _read_npz,
        "safetensors": _read_safetensors,
        "onnx": _read_tensor_proto,
    }
    try:
        if format in readers:
            return Saved(_named_dtypes(readers[format](path), raw, str(path)), format)
        if format == "text":
            values, digits = text.read_table(path)
            return Saved(values, format, digits)
        return Saved(raw.read(path) if raw and format == "raw" else read_pt(path), format)
    except InputError:
        raise
    except OSError as error:
        if error.errno in _SYSTEM_ERRORS:
            raise InputError(f"{path} cannot be read ({error.strerror})") from error
        raise _damaged(path, error) from error
    except Exception as error:  # each reader has a dozen kinds of exception for a damaged file
        raise _damaged(path, error) from error


def position(name: object) -> int | None:
    """The position that a key stands for: "arr_2" as np.savez writes it, or "2"."""
    match = re.fullmatch(r"(?:arr_)?([0-9]+)", str(name))
    return int(match[1]) if match else None


def _format_of(path: Path, may_be_raw: bool, may_be_text: bool) -> str:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is a pipe or a device; save it to a file first")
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
    except (zipfile.BadZipFile, UnicodeError, NotImplementedError) as error:
        raise _damaged(path, error) from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error})") from error
    if start.startswith(_NPY):
        return "npy"
    if start.startswith(b"\x80") and _OLD_TORCH in start:
        return "pt"
    # The header's length in 8 bytes, then its JSON.
    has_header = start[4:9] == b"\0\0\0\0{"
    # A raw float, a zero and any third value pass that test once in 256 times.
    fits = int.from_bytes(start[:8], "little") < status.st_size and start[9:10] in b'"} \n'
    if has_header and (fits or not may_be_raw):
        return "safetensors"
    suffix = path.suffix.lower()
    if start and not start.startswith(LFS_POINTER):
        if suffix == ".pb":  # protobuf has no signature
            return "onnx"
        if may_be_text and suffix in text.SUFFIXES:
            return "text"
        if may_be_raw:
            return "raw"
    raise InputError(f"{path} {_not_arrays(start, suffix)}")


def _format_of_archive(path: Path, names: list[str]) -> str:
    if any(name.endswith("/constants.pkl") for name in names):
        raise InputError(f"{path} is a TorchScript program; save the tensors with torch.save")
    if any(name.endswith("/data.pkl") for name in names):
        return "pt"
    if not all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} is a zip archive, but not one from np.savez or torch.save")
    return "npz"


def _not_arrays(start: bytes, suffix: str) -> str:
    if not start:
        return "is empty"
    if start.startswith(LFS_POINTER):
        return "is a Git LFS pointer, not the data; run git lfs pull"
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return "is compressed; unpack it first"
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "looks like a pickle, which can run code; save it with torch.save or np.savez"
    if suffix in text.SUFFIXES:
        return "is text, which keeps no dtype, and only closecall compare reads it; use np.save"
    raw = "" if suffix in _NOT_RAW else ", or raw bytes if given --dtype"
    return (
        "is not a file of arrays; closecall reads .npy, .npz, .safetensors, .pt and ONNX's .pb,"
        f" and compare also reads .csv, .tsv and .txt{raw}"
    )


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is truncated or damaged ({describe(error)})")


def _named_dtypes(content: Any, raw: Raw | None, name: str) -> Any:
    if isinstance(content, dict):
        return {
            key: _named_dtypes(item, raw, f"{key!r} in {name}") for key, item in content.items()
        }
    if isinstance(content, tuple):
        return tuple(_named_dtypes(item, raw, name) for item in content)
    if content.dtype != np.dtype("V1"):
        return content
    if raw and raw.could_be(content):
        return content.view(raw.dtype)
    raise InputError(f"{name} {_NO_FLOAT8}")


def _read_safetensors(path: Path) -> dict[str, Array]:
    """Sorted by name: the format does not keep the order in which tensors were given."""
    # The library checks the whole header against the file, but can only return copies.
    with safetensors.safe_open(path, "numpy") as checked:
        names = sorted(checked.keys())
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        mapping, start = FileMapping.of(file), file.tell()
    arrays = {}
    for name in names:
        tensor = header[name]
        if tensor["dtype"] == "F4":
            first, end = tensor["data_offsets"]
            packed = mapping.array(start + first, np.dtype(np.uint8), (end - first,))
            arrays[name] = unpacked_float4(packed).reshape(tensor["shape"])
            continue
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(
                f"{name!r} in {path} has the dtype {tensor['dtype']}, which closecall does not know"
            )
        dtype = np.dtype(dtype_named(_SAFETENSORS_DTYPES[tensor["dtype"]]))
        dtype = dtype if sys.byteorder == "little" else dtype.newbyteorder("<")
        arrays[name] = mapping.array(start + tensor["data_offsets"][0], dtype, tensor["shape"])
    return arrays


def _read_tensor_proto(path: Path) -> Array:
    """As in the test_data_set folders of ONNX's models."""
    try:
        import onnx
    except ImportError:
        raise InputError(f"reading {path} needs the onnx package: pip install onnx") from None
    tensor = onnx.load_tensor(path, format="protobuf")
    if onnx.external_data_helper.uses_external_data(tensor):
        raise InputError(f"{path} is an ONNX tensor whose values are in another file")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (TypeError, ValueError, KeyError):
        raise InputError(f"{path} is protobuf, but not one whole ONNX TensorProto") from None


# NumPy's files. np.load maps neither an archive's members nor a second array.


def _read_npy(path: Path) -> Array | tuple[Array, ...]:
    """Several calls of np.save on one open file leave the arrays one after another."""
    arrays, offset = [], 0
    with path.open("rb") as file:
        mapping = FileMapping.of(file)
        while offset < len(mapping):
            array, offset = _array_at(file, mapping, offset, len(mapping), str(path))
            arrays.append(array)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _read_npz(path: Path) -> dict[str, Array]:
    """Compressed members are unpacked into a temporary file, which is mapped in its turn."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if all(member.compress_type == zipfile.ZIP_STORED for member in members):
            if damaged := archive.testzip():
                raise ValueError(f"the checksum of {damaged!r} is wrong")
            return _members(file, {member: data_offset(file, member) for member in members}, path)
        _check_room(path, sum(member.file_size for member in members))
        with tempfile.TemporaryFile() as unpacked:
            offsets = {}
            for member in members:
                offsets[member] = unpacked.tell()
                with archive.open(member) as stream:
                    shutil.copyfileobj(stream, unpacked, _BUFFER)
            return _members(unpacked, offsets, path)


def data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """After the member's own header: 30 bytes, which end in the lengths of two more fields."""
    file.seek(member.header_offset + 26)
    lengths: tuple[int, int] = struct.unpack("<HH", file.read(4))
    return file.tell() + sum(lengths)


def _check_room(path: Path, size: int) -> None:
    folder = tempfile.gettempdir()
    if size > MAX_UNPACKED:
        reason = f"over the limit of {MAX_UNPACKED >> 30} GiB"
    elif size > shutil.disk_usage(folder).free:
        reason = f"more than is free in {folder} (set TMPDIR)"
    else:
        return
    raise InputError(
        f"{path} unpacks to {size:,} bytes, {reason}; np.savez writes files that need no unpacking"
    )


def _members(file: IO[bytes], offsets: dict[zipfile.ZipInfo, int], path: Path) -> dict[str, Array]:
    mapping, arrays = FileMapping.of(file), {}
    for member, offset in offsets.items():
        key, end = member.filename.removesuffix(".npy"), offset + member.file_size
        arrays[key], _ = _array_at(file, mapping, offset, end, f"{key!r} in {path}")
    return arrays


def _array_at(
    file: IO[bytes], mapping: FileMapping, offset: int, end: int, name: str
) -> tuple[Array, int]:
    """The array whose header is at `offset`, and the offset after it."""
    file.seek(offset)
    # NumPy writes float8_e5m2 under a name that it cannot read back.
    header = BytesIO(file.read(_MAX_HEADER).replace(b"'<f1'", b"'|V1'", 1))
    is_first_version = npy.read_magic(header) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(header)
    if dtype.hasobject:
        raise InputError(
            f"{name} is a pickled Python object (a dict, None or a ragged list), and a pickle"
            " can run code; save only arrays, as in np.savez(file, x=x, weight=weight)"
        )
    # NumPy saves the types of ml_dtypes as bare bytes. Only bfloat16 has two of them.
    if dtype == np.dtype("V2"):
        dtype = np.dtype(dtype_named("bfloat16"))
    start, size = offset + header.tell(), math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or start + size > end:
        raise ValueError(f"the shape {list(shape)} takes {size:,} bytes; {end - start:,} are left")
    return mapping.array(start, dtype, shape, order="F" if is_fortran else "C"), start + size
