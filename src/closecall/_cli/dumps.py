"""From the two paths given to `closecall compare`, to pairs of arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._arrays.convert import Array, as_array, is_array_like
from .._arrays.io import files
from .._arrays.io.pairing import Dump, Key, Pairing, list_dumps, listing, pair_names
from .._arrays.io.raw import Raw, is_bits
from .._core.errors import InputError
from .._core.formats import format_of
from .._core.importing import require_torch
from .._output.results.outcome import Outcome
from .console import warn


@dataclass(frozen=True)
class ArrayPair:
    test: str
    key: Key  # None if the files hold nothing else
    actual: Array
    expected: Array


def file_pairs(outcome: Outcome, actual: Path, expected: Path) -> list[tuple[Path, Path]]:
    if not actual.is_dir() and not expected.is_dir():
        return [(actual, expected)]
    for folder, other in ((actual, expected), (expected, actual)):
        if not other.is_dir():
            what = f"is a file and {folder} is a folder; give two files or two folders"
            outcome.add_problem(other, f"{other} {what if other.exists() else 'does not exist'}")
            return []
    got, due = (_dumps_in(outcome, folder) for folder in (actual, expected))
    if not got or not due:
        return []
    pairs = pair_names(got, due)
    for names, paired, here, there in (
        (got, set(pairs), actual, expected),
        (due, set(pairs.values()), expected, actual),
    ):
        for path in (here / name for name in names if name not in paired):
            outcome.add_problem(path, f"{path} has no counterpart in {there}")
    return [(actual / first, expected / second) for first, second in pairs.items()]


def _dumps_in(outcome: Outcome, folder: Path) -> list[str]:
    found = list_dumps(folder)
    for error in found.unreadable:
        outcome.add_problem(error.filename, f"{error.filename} cannot be read ({error.strerror})")
    if found.skipped:
        names = [path.relative_to(folder).as_posix() for path in found.skipped]
        warn(f"skipped in {folder}, as not arrays: {listing(names)}")
    if not found.dumps and not found.unreadable:
        outcome.add_problem(folder, f"{folder} holds no files of arrays")
    return found.dumps


def load(path: Path, raw: Raw | None) -> Dump:
    return Dump.of(files.load(path, _read_pt, raw), path)


def _read_pt(path: Path) -> Any:
    require_torch(f"reading {path}")
    from .pt_files import read_mapped

    return read_mapped(path)


def array_pairs(
    outcome: Outcome, actual: Dump, expected: Dump, pairing: Pairing, raw: Raw | None
) -> Iterator[ArrayPair]:
    is_alone = len(actual.leaves) == len(expected.leaves) == 1
    for got, due in pairing.pairs:
        first, second = actual.leaves[got], expected.leaves[due]
        if not is_alone and not is_array_like(first) and repr(first) == repr(second):
            continue  # a note, such as a model's name, that is the same on both sides
        sides = []
        for dump, key in ((actual, got), (expected, due)):
            with outcome.using(dump.path):
                sides.append(_DumpedArray(dump, key, as_array(dump.leaves[key], dump.name(key))))
        if len(sides) == 2:
            sides = _as_floats(sides, raw, is_alone) if raw else sides
            arrays = [side.fitted(outcome, other, raw) for side, other in (sides, sides[::-1])]
            if arrays[0] is not None and arrays[1] is not None:
                key = None if is_alone else got if isinstance(got, str) else due
                test = str(actual.path) if key is None else f"{actual.path}:{key}"
                yield ArrayPair(test, key, arrays[0], arrays[1])


def _as_floats(sides: list["_DumpedArray"], raw: Raw, is_alone: bool) -> list["_DumpedArray"]:
    """Real integers that were read as floats would pass for rounding when they are off by one."""
    is_meant = is_alone and raw.is_for_one_pair
    if all(side.array.dtype.kind in "biu" for side in sides) and not is_meant:
        if all(raw.could_be(side.array) for side in sides):
            name = sides[0].dump.name(sides[0].key)
            warn(f"{name} is compared as integers; if it is {raw.dtype}, compare it by itself")
        return sides
    return [
        replace(side, array=side.array.view(raw.dtype)) if raw.could_be(side.array) else side
        for side in sides
    ]


@dataclass(frozen=True)
class _DumpedArray:
    dump: Dump
    key: Key
    array: Array

    def fitted(self, outcome: Outcome, other: "_DumpedArray", raw: Raw | None) -> Array | None:
        """A file can lose its shape or its dtype. That is no fault of the kernel that made it."""
        with outcome.using(self.dump.path):
            self._refuse_raw_bits(other)
            is_flat = self.dump.format == "raw" and raw is not None and raw.shape is None
            return self._shaped_like(other) if is_flat else self.array
        return None

    def _shaped_like(self, other: "_DumpedArray") -> Array:
        is_longer_raw = other.dump.format == "raw" and self.array.size > other.array.size
        if self.array.size == other.array.size:
            return self.array.reshape(other.array.shape)
        if is_longer_raw:
            return self.array  # the shorter one is the one to complain of
        raise InputError(
            f"{self.dump.path} holds {self.array.size:,} {self.array.dtype} values, but"
            f" {other.dump.name(other.key)} holds {other.array.size:,}; it may be cut short,"
            " or have another dtype"
        )

    def _refuse_raw_bits(self, other: "_DumpedArray") -> None:
        mine, theirs = self.array.dtype, other.array.dtype
        if is_bits(self.array) and format_of(theirs) and mine.itemsize == theirs.itemsize:
            raise InputError(
                f"{self.dump.name(self.key)} holds {mine} where the other side holds {theirs};"
                f" if those are raw bits, give --dtype {theirs}"
            )
