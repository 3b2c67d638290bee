"""From the two paths given to `closecall compare`, to pairs of arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays.convert import Array, as_array, is_array_like
from .._arrays.io import files
from .._arrays.io.pairing import Dump, Key, Pairing, list_dumps, listing, pair_names
from .._arrays.io.raw import Raw, is_bits
from .._arrays.io.text import Digits
from .._arrays.numerics import finite, finite_abs, norm, widen
from .._core.errors import InputError
from .._core.formats import FLOAT64, format_of
from .._core.importing import require_torch
from .._output.results.outcome import Outcome
from .console import warn


@dataclass(frozen=True)
class ArrayPair:
    test: str
    key: Key  # None if the files hold nothing else
    actual: Array
    expected: Array
    hidden_by_printing: float = 0.0  # the difference that too few digits explain, in norm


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
    return Dump.of(files.load(path, _read_pt, raw, may_be_text=True), path)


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
                pair = ArrayPair(test, key, arrays[0], arrays[1])
                yield _within_printing(pair, actual.digits, expected.digits)


def _within_printing(pair: ArrayPair, *digits: Digits | None) -> ArrayPair:
    """Elements that agree as far as a text file prints them are made equal."""
    if not any(digits) or pair.actual.shape != pair.expected.shape:
        return pair
    got, due = widen(pair.actual), widen(pair.expected)
    allowed = np.zeros(got.shape)
    for kept, values in zip(digits, (pair.actual, pair.expected), strict=True):
        if kept:
            # Reading the digits into a float has rounded them once more.
            allowed += kept.uncertainty(widen(values))
            allowed += finite_abs(values) * (format_of(values.dtype) or FLOAT64).unit
    with np.errstate(invalid="ignore"):
        agree = np.isfinite(got - due) & (np.abs(got - due) <= allowed)
    hidden = norm(got[agree] - due[agree]) / (norm(finite(due)) or 1.0)
    if digits[0]:
        pair = replace(pair, actual=np.where(agree, due, got).astype(pair.actual.dtype))
    else:
        pair = replace(pair, expected=np.where(agree, got, due).astype(pair.expected.dtype))
    return replace(pair, hidden_by_printing=hidden)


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
            if self.dump.format == "text":
                return self._as_table_of(other, raw)
            self._refuse_raw_bits(other)
            is_flat = self.dump.format == "raw" and raw is not None and raw.shape is None
            return self._shaped_like(other) if is_flat else self.array
        return None

    def _as_table_of(self, other: "_DumpedArray", raw: Raw | None) -> Array:
        values, theirs = self.array, other.array
        if values.size != theirs.size:
            if other.dump.format == "text" and values.size < theirs.size:
                return values  # one complaint is enough
            raise InputError(
                f"{self.dump.path} holds a table of shape {list(values.shape)}, but"
                f" {other.dump.name(other.key)} has the shape {list(theirs.shape)}; look for a"
                " row of column numbers, an index column, decimal commas or a file cut short"
            )
        if format_of(theirs.dtype) and values.dtype.kind == "i":
            values = values.astype(np.float64)
        if raw and format_of(raw.dtype) and values.dtype.kind != "c":
            values = values.astype(raw.dtype)
        is_folded = values.ndim != theirs.ndim and (other.dump.format != "text" or values.ndim < 2)
        return values.reshape(theirs.shape) if is_folded and other.dump.format != "raw" else values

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
