"""Numbers and arrays as they were printed, with the digits that printing kept."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

# The bounds on digits keep every search linear; a float64 in full has 17, and 309 as an integer.
_UNSIGNED = r"(?:(?:\d{1,310}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?|nan|inf)"
NUMBER = rf"[-+]?{_UNSIGNED}"
# Both torch and NumPy abridge an array of more than 1,000 elements unless they are told not to.
MAX_ELEMENTS = 1000
_VALUE = rf"(?>{NUMBER})(?:\ ?[-+]{_UNSIGNED}\ *j|j)?"
_OPENING = re.compile(r"\s*(?:[\w.]{0,30}(?:tensor|[aA]rray|float\d\d|complex\d+)\()?\(?")
# A value that runs into "..." was cut there, and one that runs into a letter is no value.
_ELEMENTS = re.compile(
    rf"(?:[\s,\[\]]*+(?:\.\.\.(?![\d.])|{_VALUE}(?![\w:/]|\.\.))){{1,{MAX_ELEMENTS}}}+"
)
# PyTorch 0.4 printed a common factor first, which must not pass for an element.
_FACTOR = re.compile(rf"{NUMBER} \* ")
_VALUES = re.compile(_VALUE)
_CLOSING = re.compile(r"[\s,\]]*+(?:[a-z_]+=(?:\([^()]*\)|[^\s,()]+)[\s,]*+){0,5}\)")
_DTYPE = re.compile(r"dtype=(?:torch\.|np\.|jnp\.)?['\"]?(\w+)")
_LAST_PLACE = re.compile(r"\.(\d*)(?:[eE]([-+]?\d+))?|[eE]([-+]?\d+)")


class Printed(float):
    """A number that knows how far the true one may lie from it."""

    __slots__ = ("slack",)
    slack: float

    def __new__(cls, text: str) -> "Printed":
        number = super().__new__(cls, text)
        number.slack = _half_last_place(text)
        return number

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)  # a copy in a verdict's evidence is a plain number


def _half_last_place(text: str) -> float:
    found = _LAST_PLACE.search(text)
    if not found:
        return 0.5
    place = int(found[2] or found[3] or 0) - len(found[1] or "")
    return 0.5 * 10.0 ** min(place, 300)  # a larger power may overflow


@dataclass(frozen=True)
class Values:
    """The elements of an array that a message shows, in order."""

    elements: Sequence[complex]
    slack: Sequence[float]  # how far printing may have moved each
    dtype: str | None = None  # if printed
    closed: bool = False  # its end was printed, so a missing dtype is the library's default
    gaps: tuple[int, ...] = ()  # the number of elements before each "..."

    @property
    def is_whole(self) -> bool:
        return self.closed and not self.gaps


def values_at(text: str, start: int = 0, decimals: int = 4) -> Values | None:
    """The array or scalar that starts here, as torch, NumPy, JAX or IREE print it.

    `decimals` is what the printer keeps at least, though "1." shows none; 4 is PyTorch's.
    """
    opening = _OPENING.match(text, start)
    if opening and _FACTOR.match(text, opening.end()):
        return None
    body = _ELEMENTS.match(text, opening.end() if opening else start)
    if not opening or not body:
        return None
    texts: list[str] = []
    gaps = []
    for run in body[0].split("..."):
        texts += _VALUES.findall(run)
        gaps.append(len(texts))
    if body.end() == len(text) and "[" in body[0] and not body[0].endswith("..."):
        texts.pop()  # the text may stop in the middle of a number
    if not texts:
        return None
    closing = _CLOSING.match(text, body.end()) if opening[0].endswith("(") else None
    dtype = _DTYPE.search(closing[0]) if closing else None
    elements: Sequence[complex]
    if "j" in body[0]:
        elements = tuple(complex(each.replace(" ", "")) for each in texts)
    else:
        elements = array("d", map(float, texts))  # a quarter of a tuple's memory
    return Values(
        elements, _slacks(texts, decimals), dtype and dtype[1], bool(closing), tuple(gaps[:-1])
    )


def _slacks(texts: list[str], decimals: int) -> Sequence[float]:
    """Trailing zeros are dropped in print, so "1.5" is as exact as its longest neighbour."""
    shown = re.findall(r"\.(\d*+)(?![eE])", " ".join(texts))
    fixed = 0.5 * 10.0 ** -max([decimals, *map(len, shown)])
    return array("d", (_half_last_place(each) if "e" in each else fixed for each in texts))


def scalar(text: str) -> Values | None:
    """A number that Python printed, which is exact."""
    values = values_at(text)
    return values and Values(values.elements[:1], (0.0,), closed=True)


def index_in(text: str | None) -> tuple[int, ...] | None:
    return None if text is None else tuple(map(int, re.findall(r"\d{1,18}", text)))
