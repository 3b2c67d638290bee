"""Files, folders, archives and standard input, each opened as a series of plain streams."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from .._core.errors import InputError, describe
from .._core.progress import Progress

STDIN = "-"
# Logs of identical lines pack about 300 to 1, and a bomb comes near deflate's limit of 1,032.
MAX_RATIO = 500
ALWAYS_ALLOWED = 256 << 20  # bytes that an input may unpack to, whatever its ratio
MAX_UNPACKED = 64 << 30
MAX_DEPTH = 4  # a .log.gz in a .tar.gz in a .zip
MAX_MEMBERS = 100_000

_HEAD = 512  # one tar header
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % size: bz2.open for size in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)

Reader = Callable[[str, IO[bytes]], None]
Complain = Callable[[str, str], None]  # an input's name, and what is wrong with it


class _OverLimit(Exception):
    """Ends the reading of a whole input, and not only of one member."""


def read_inputs(given: list[str], read: Reader, complain: Complain, skip: Collection[Path]) -> None:
    """Call `read` on each log, and `complain` of each that cannot be used."""
    for name in given:
        if name == STDIN:
            _Unpacker(read, complain).open_stdin()
        elif Path(name).is_dir():
            _read_folder(Path(name), read, complain, skip)
        else:
            _Unpacker(read, complain).open_file(name)


def _read_folder(folder: Path, read: Reader, complain: Complain, skip: Collection[Path]) -> None:
    def unreadable(error: OSError) -> None:
        complain(str(error.filename), f"cannot be read ({error.strerror})")

    is_empty = True
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(each for each in folders if not _is_clutter(each))
        for path in sorted(Path(parent, each) for each in files if not _is_clutter(each)):
            is_special = path.exists() and not path.is_file()  # a pipe would never end
            if not is_special and path.resolve() not in skip:
                is_empty = False
                _Unpacker(read, complain).open_file(str(path))
    if is_empty:
        complain(str(folder), "holds no files")


def _is_clutter(name: str) -> bool:
    parts = PurePosixPath(name).parts
    hidden = (part.startswith(".") and part != ".." for part in parts)
    return any(hidden) or "__MACOSX" in parts or "__pycache__" in parts


class _Unpacker:
    """One file and all that is packed in it, under one limit on the unpacked size."""

    def __init__(self, read: Reader, complain: Complain) -> None:
        self._read, self._complain = read, complain
        self._packed = self._unpacked = self._members = 0
        self._progress = Progress()

    def open_file(self, name: str) -> None:
        with self._guarded(name, is_outermost=True), Path(name).open("rb") as stream:
            self._open_outermost(name, stream)

    def open_stdin(self) -> None:
        with self._guarded("standard input", is_outermost=True):
            self._open_outermost("standard input", sys.stdin.buffer)

    def _open_outermost(self, name: str, stream: IO[bytes]) -> None:
        if stream.isatty():  # someone is pasting
            self._open(name, stream, 0)
            return
        with Progress(f"reading {name}"), self._progress:
            self._open(name, stream, 0)

    @contextmanager
    def _guarded(self, name: str, is_outermost: bool = False) -> Iterator[None]:
        try:
            yield
        except (InputError, _OverLimit) as error:
            if isinstance(error, _OverLimit) and not is_outermost:
                raise
            self._complain(name, str(error))
        except _DAMAGE as error:
            self._complain(name, f"is damaged ({describe(error)})")
        except OSError as error:
            reason = f"cannot be read ({error.strerror})" if error.strerror else None
            self._complain(name, reason or f"is damaged ({describe(error)})")

    def _open(self, name: str, stream: IO[bytes], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"is packed more than {MAX_DEPTH} layers deep")
        head = stream.read(_HEAD)
        whole = io.BufferedReader(
            _CountingStream(head, stream, lambda size: self._count(size, depth))
        )
        unpack = next((how for magic, how in _COMPRESSED.items() if head.startswith(magic)), None)
        if unpack:
            self._open(name, unpack(whole), depth + 1)
        elif head.startswith(_ZIP):
            self._open_zip(name, whole, depth)
        elif head[257:262] == b"ustar":
            self._open_tar(name, whole, depth)
        elif head.startswith(_ZSTANDARD):
            raise InputError("is compressed with Zstandard; pipe it in through zstd -dc")
        else:
            self._read(name, whole)

    def _open_zip(self, name: str, stream: IO[bytes], depth: int) -> None:
        with tempfile.TemporaryFile() as copy:  # a zip file's index is at its end
            shutil.copyfileobj(stream, copy)
            try:
                archive = zipfile.ZipFile(copy)
            except (NotImplementedError, ValueError) as error:
                raise InputError(f"is damaged ({describe(error)})") from error
            self._check(sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                inner = f"{name}/{member.filename}"
                if self._is_wanted(member.filename) and not member.filename.endswith("/"):
                    with self._guarded(inner), _opened(archive, member) as content:
                        self._open(inner, content, depth + 1)

    def _open_tar(self, name: str, stream: IO[bytes], depth: int) -> None:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            for member in archive:
                is_wanted = self._is_wanted(member.name) and member.isfile()
                if is_wanted and (content := archive.extractfile(member)):
                    inner = f"{name}/{member.name.removeprefix('./')}"
                    with self._guarded(inner):
                        self._open(inner, content, depth + 1)

    def _is_wanted(self, member: str) -> bool:
        self._members += 1
        if self._members > MAX_MEMBERS:
            raise _OverLimit(f"holds more than {MAX_MEMBERS:,} files")
        return not _is_clutter(member)

    def _count(self, size: int, depth: int) -> None:
        if depth == 0:
            self._packed += size
            self._progress.show(f"{self._packed // 10**6:,} MB so far")
        else:
            self._unpacked += size
            self._check(self._unpacked)

    def _check(self, unpacked: int) -> None:
        limit = min(max(ALWAYS_ALLOWED, MAX_RATIO * self._packed), MAX_UNPACKED)
        if unpacked > limit:
            raise _OverLimit(
                f"unpacks to more than {limit >> 20:,} MiB, the limit for its size;"
                " if it is a real log, unpack it first"
            )


def _opened(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except (RuntimeError, ValueError) as error:  # encrypted, or packed by an unknown method
        reason = "it is encrypted" if member.flag_bits & 1 else describe(error)
        raise InputError(f"cannot be unpacked ({reason})") from error


class _CountingStream(io.RawIOBase):
    """A stream with its first bytes put back, which reports how much is read."""

    def __init__(self, head: bytes, rest: IO[bytes], count: Callable[[int], None]) -> None:
        self._head, self._rest, self._count = head, rest, count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._head:
            data, self._head = self._head[: len(buffer)], self._head[len(buffer) :]
        else:
            # read1 gives what there is before the damage in a cut file; read would lose it.
            data = getattr(self._rest, "read1", self._rest.read)(len(buffer))
        self._count(len(data))
        buffer[: len(data)] = data
        return len(data)
