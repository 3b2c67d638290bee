"""A table of numbers, as np.savetxt, pandas or a spreadsheet writes it."""

import csv
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes

from ..._core.errors import InputError
from ..._core.formats import FLOAT32
from ..convert import Array

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 128 << 20  # each cell is a Python string at first, of some 80 bytes
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = ";\t|,"  # a comma may be a decimal mark beside any of the others
# With the space, so as to spare a spreadsheet's #N/A. A pasted table may keep Markdown's fences.
_COMMENT = re.compile(r"(?:#(?!\S)|```).*")
_FLOAT32_DIGITS, _FLOAT64_DIGITS = 9, 17  # what tells every two numbers of the format apart

Row = tuple[int, list[str]]  # a line's number, and its cells


@dataclass(frozen=True)
class Digits:
    """How much of each number a file keeps. Either limit may be the one that it was written to."""

    significant: int
    last_place: int  # as a power of ten

    def uncertainty(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            place = np.floor(np.log10(np.abs(values))) + 1 - self.significant
        return np.asarray(0.5 * 10.0 ** np.fmax(place, self.last_place))


def read_table(path: Path) -> tuple[Array, Digits | None]:
    """The values, and their digits if printing may have rounded them."""
    rows = _without_labels(_rows(path))
    if not rows:
        raise InputError(f"{path} holds no rows of numbers")
    width = len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"{path}, line {line}, has {len(cells)} values where line {rows[0][0]} has {width}"
            )
    texts = _with_decimal_points([cell for _, cells in rows for cell in cells], path)
    try:
        values, digits = _values(texts)
    except ValueError:
        place = next(n for n, text in enumerate(texts) if not _is_number(text))
        line, cells = rows[place // width]
        what = f"{cells[place % width]!r:.40}, not a number" if texts[place] else "empty"
        raise InputError(f"{path}, line {line}, column {place % width + 1}, is {what}") from None
    return values.reshape(-1, width) if min(len(rows), width) > 1 else values, digits


def _rows(path: Path) -> list[Row]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB of text; save it with np.save")
    # The library's default limit on punctuation is one for prose.
    decoded = from_bytes(path.read_bytes(), threshold=2.0, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise InputError(f"{path} is not text; if it is raw bytes, give it another suffix")
    lines = _COMMENT.sub("", str(decoded).replace("\u2212", "-")).splitlines()
    last = [re.sub(r'"[^"]*"', "", line) for line in lines if re.search(r"\d", line)][-3:]
    shared = (each for each in _SEPARATORS if 2 * sum(each in line for line in last) >= len(last))
    separator = next(shared, None)
    split = csv.reader(lines, delimiter=separator) if separator else map(str.split, lines)
    rows = [(n, [cell.strip('\xa0\t "') for cell in cells]) for n, cells in enumerate(split, 1)]
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in rows if row[1]]


def _without_labels(rows: list[Row]) -> list[Row]:
    """Less titles and column names, and the index that pandas writes under an empty name."""
    for start, (_, cells) in enumerate(rows):
        names = cells[1:]
        are_names = names == [str(n) for n in range(len(names))] or not any(map(_is_number, names))
        if not cells[0] and all(names) and are_names:
            return [(line, cells[1:]) for line, cells in rows[start + 1 :]]
        if _is_number(cells[0].replace(",", ".")) or _is_number(cells[-1]) > (len(cells) == 2):
            return rows[start:]
    return []


def _with_decimal_points(texts: list[str], path: Path) -> list[str]:
    with_comma = [text for text in texts if "," in text]
    if not with_comma:
        return texts
    if any("." in text for text in texts) or all(
        re.fullmatch(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+", text) for text in with_comma
    ):
        raise InputError(
            f"{path} holds {with_comma[0]!r:.40}, where the comma may be a decimal mark or may"
            " group thousands; save it with decimal points and no grouping"
        )
    return [text.replace(",", ".") for text in texts]


def _number(text: str) -> complex:
    return complex(text) if "j" in text else float(text)


def _is_number(text: str) -> bool:
    try:
        _number(text)
    except ValueError:
        return False
    return True


def _values(texts: list[str]) -> tuple[Array, Digits | None]:
    if all(re.fullmatch(r"[-+]?\d{1,18}", text) for text in texts):
        return np.array(texts, np.int64), None
    values = np.array(list(map(_number, texts)))
    numbers = re.findall(r"[\d.]+(?:[eE][-+]?\d+)?", " ".join(texts)) or ["0"]
    printed = [Decimal(number).as_tuple() for number in numbers]
    digits = Digits(
        max(len(each.digits) for each in printed), min(int(each.exponent) for each in printed)
    )
    with np.errstate(over="ignore"):
        narrow = values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)
    # Text has no dtype. Values that float32 holds, as far as they are printed, came from it.
    is_short = digits.significant <= _FLOAT32_DIGITS
    allowed = FLOAT32.unit * np.abs(values) if is_short else digits.uncertainty(values)
    with np.errstate(invalid="ignore"):
        fits = not (np.abs(narrow - values) > allowed).any()
    is_exact = digits.significant >= _FLOAT64_DIGITS
    return narrow if fits else values, None if is_exact else digits
