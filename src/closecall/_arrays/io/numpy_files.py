""".npy and .npz files, mapped. np.load maps neither an archive's members nor a second array."""

import math
import shutil
import struct
import tempfile
import zipfile
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..._core.errors import InputError
from ..convert import Array, dtype_named
from ..mapping import Mapping

# Bytes: the weights of a 30-billion-parameter model in 16 bits.
MAX_UNPACKED = 64 << 30
_BUFFER = 1 << 20
# NumPy itself refuses a header above 10,000 bytes.
_MAX_HEADER = 1 << 14


def read_npy(path: Path) -> Array | tuple[Array, ...]:
    """Several calls of np.save on one open file leave the arrays one after another."""
    arrays, offset = [], 0
    with path.open("rb") as file:
        mapping = Mapping.of(file)
        while offset < len(mapping):
            array, offset = _array_at(file, mapping, offset, len(mapping), str(path))
            arrays.append(array)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def read_npz(path: Path) -> dict[str, Array]:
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
    mapping, arrays = Mapping.of(file), {}
    for member, offset in offsets.items():
        key, end = member.filename.removesuffix(".npy"), offset + member.file_size
        arrays[key], _ = _array_at(file, mapping, offset, end, f"{key!r} in {path}")
    return arrays


def _array_at(
    file: IO[bytes], mapping: Mapping, offset: int, end: int, name: str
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
