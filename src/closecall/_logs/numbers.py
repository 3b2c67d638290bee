"""Numbers and arrays as they were printed, with the digits that printing kept."""

import math
import re
from dataclasses import dataclass

# The bounds on digits keep every search linear; a float64 in full has 17, and 309 as an integer.
_UNSIGNED = r"(?:(?:\d{1,310}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?|nan|inf)"
NUMBER = rf"[-+]?{_UNSIGNED}"
_VALUE = rf"(?P<real>{NUMBER})(?:\ *(?P<imaginary>[-+]{_UNSIGNED})\ *j|(?P<pure>j))?"
_ELEMENT = re.compile(rf"[\s,\[\]]*+(?:(?P<gap>\.\.\.)|{_VALUE}(?![a-zA-Z_\d:/]))")
_CLOSING = re.compile(r"[\s,\]]*+(?:[a-z_]+=(?:\([^()]*\)|[^\s,()]+)[\s,]*+){0,5}\)")
_DTYPE = re.compile(r"dtype=(?:torch\.|np\.|jnp\.)?['\"]?(\w+)")
_LAST_PLACE = re.compile(r"\.(\d*)(?:[eE]([-+]?\d+))?|[eE]([-+]?\d+)")
# Both torch and NumPy abridge an array of more than 1,000 elements unless they are told not to.
MAX_ELEMENTS = 1000


class Printed(float):
    """A number that knows how far the true one may lie from it."""

    __slots__ = ("slack",)
    slack: float

    def __new__(cls, text: str) -> "Printed":
        number = super().__new__(cls, text)
        number.slack = _half_last_place(text)
        return number

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (repr(float(self)),)


def _half_last_place(text: str) -> float:
    found = _LAST_PLACE.search(text)
    if not found:
        return 0.5
    place = int(found[2] or found[3] or 0) - len(found[1] or "")
    return 0.5 * 10.0 ** min(place, 300)


@dataclass(frozen=True)
class Values:
    """The elements of an array that a message shows, in order."""

    elements: tuple[complex, ...]
    slack: tuple[float, ...]  # how far printing may have moved each
    dtype: str | None = None  # if printed
    closed: bool = False  # its end was printed, so a missing dtype is the library's default
    gaps: tuple[int, ...] = ()  # the number of elements before each "..."

    @property
    def is_whole(self) -> bool:
        return self.closed and not self.gaps


def values_at(text: str, start: int = 0) -> Values | None:
    """The array or scalar that starts here, as torch, NumPy, JAX or IREE print it."""
    opening = re.compile(r"\s*(?:[\w.]{0,30}(?:tensor|[aA]rray|float\d\d|complex\d+)\()?\(?")
    position = opening.match(text, start).end()  # type: ignore[union-attr]
    is_call = text[start:position].endswith("(")
    elements: list[complex] = []
    texts: list[str] = []
    gaps: list[int] = []
    depth = 0
    while len(elements) < MAX_ELEMENTS and (found := _ELEMENT.match(text, position)):
        between = text[position : found.start("gap" if found["gap"] else "real")]
        depth += between.count("[") - between.count("]")
        if elements and depth <= 0 and (is_call or "[" in text[start:position]):
            break
        position = found.end()
        if found["gap"]:
            gaps.append(len(elements))
        else:
            elements.append(_element(found))
            texts.append(found["real"])
    if not elements:
        return None
    closing = _CLOSING.match(text, position) if is_call else None
    dtype = _DTYPE.search(closing[0]) if closing else None
    return Values(tuple(elements), _slacks(texts), dtype and dtype[1], bool(closing), tuple(gaps))


def _element(found: re.Match[str]) -> complex:
    if found["pure"]:
        return complex(0, float(found["real"]))
    if found["imaginary"]:
        return complex(float(found["real"]), float(found["imaginary"]))
    return float(found["real"])


def _slacks(texts: list[str]) -> tuple[float, ...]:
    """Trailing zeros are dropped in print, so "1.5" is as exact as its longest neighbour."""
    own = {text: _half_last_place(text) for text in set(texts)}
    fixed = min((own[text] for text in own if "e" not in text.lower()), default=math.inf)
    # No printer in use keeps fewer than four decimals, though "1." shows none.
    fixed = min(fixed, 5e-5)
    return tuple(own[text] if "e" in text.lower() else fixed for text in texts)


def scalar(text: str) -> Values | None:
    """A number that Python printed, which is exact."""
    values = values_at(text)
    return values and Values(values.elements[:1], (0.0,), closed=True)


def index_in(text: str | None) -> tuple[int, ...] | None:
    return None if text is None else tuple(map(int, re.findall(r"\d{1,18}", text)))
