"""What one assertion or exception printed, and its numbers with the digits that printing kept."""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

# The bounds on digits keep every search linear; a float64 in full has 17, and 309 as an integer.
_UNSIGNED = r"(?:(?:\d{1,310}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?|nan|inf)"
NUMBER = rf"[-+]?{_UNSIGNED}"
# Both torch and NumPy abridge an array of more than 1,000 elements unless they are told not to.
MAX_ELEMENTS = 1000
_IMAGINARY = rf"(?:\ ?[-+]{_UNSIGNED}\ *j|j)?"
_OPENING = re.compile(r"\s*(?:[\w.]{0,30}(?:tensor|[aA]rray|float\d\d|complex\d+)\()?\(?")
# A value that runs into "..." was cut there, and one that runs into a letter is no value.
# Looking ahead and then matching what was seen takes a number whole, with no backtracking.
_WHOLE_VALUE = rf"(?=({NUMBER}))\1{_IMAGINARY}"
_ELEMENTS = re.compile(
    rf"(?:[\s,\[\]]*(?:\.\.\.(?![\d.])|{_WHOLE_VALUE}(?![\w:/]|\.\.))){{1,{MAX_ELEMENTS}}}"
)
# PyTorch 0.4 printed a common factor first, which must not pass for an element.
_FACTOR = re.compile(rf"{NUMBER} \* ")
_VALUES = re.compile(NUMBER + _IMAGINARY)
_CLOSING = re.compile(r"[\s,\]]*(?:[a-z_]+=(?:(?:dtype)?\([^()]*\)|[^\s,()]+)[\s,]*){0,5}\)")
_DTYPE = re.compile(r"dtype=(?:dtype\(|torch\.|np\.|jnp\.)?['\"]?(\w+)")
_LAST_PLACE = re.compile(r"\.(\d*)(?:[eE]([-+]?\d+))?|[eE]([-+]?\d+)")


class PrintedFloat(float):
    """A number that knows how far the true one may lie from it."""

    __slots__ = ("uncertainty",)
    uncertainty: float

    def __new__(cls, text: str) -> "PrintedFloat":
        number = super().__new__(cls, text)
        number.uncertainty = _half_last_place(text)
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
class PrintedArray:
    """The elements of an array that a message shows, in order."""

    elements: Sequence[complex]
    uncertainty: Sequence[float]  # how far printing may have moved each
    dtype: str | None = None  # if printed
    closed: bool = False  # its end was printed, so a missing dtype is the library's default
    gaps: tuple[int, ...] = ()  # the number of elements before each "..."

    @property
    def is_whole(self) -> bool:
        return self.closed and not self.gaps


def array_at(text: str, start: int = 0, decimals: int = 4) -> PrintedArray | None:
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
    return PrintedArray(
        elements,
        _uncertainties(texts, decimals),
        dtype and dtype[1],
        bool(closing),
        tuple(gaps[:-1]),
    )


def _uncertainties(texts: list[str], decimals: int) -> Sequence[float]:
    """Trailing zeros are dropped in print, so "1.5" is as exact as its longest neighbour."""
    shown = re.findall(r"\.(\d*)(?![\deE])", " ".join(texts))
    fixed = 0.5 * 10.0 ** -max([decimals, *map(len, shown)])
    return array("d", (_half_last_place(each) if "e" in each else fixed for each in texts))


def scalar(text: str) -> PrintedArray | None:
    """A number that Python printed, which is exact."""
    values = array_at(text)
    return values and PrintedArray(values.elements[:1], (0.0,), closed=True)


def index_in(text: str | None) -> tuple[int, ...] | None:
    return None if text is None else tuple(map(int, re.findall(r"\d{1,18}", text)))


class MessageKind(Enum):
    VALUES = auto()  # two results differ
    JACOBIAN = auto()  # `actual` is the analytical one, and `expected` the numerical one
    NOT_REENTRANT = auto()
    ATTRIBUTE = auto()  # shapes or dtypes differ
    BOUND = auto()  # some measure of the error is over a limit
    ASSERTION = auto()  # an assertion that shows nothing we can use
    EXCEPTION = auto()
    CRASH = auto()
    UNREAD = auto()  # the log shows that something failed, in a form that no reader knows
    NO_PASS = auto()  # it may have failed, and nothing says that it passed
    CUT_SHORT = auto()  # a run starts, and the log ends before it does


class MessagePart(IntEnum):
    """The parts of a message, in the order of printing. An earlier part starts a new message."""

    EXCEPTION = auto()
    TITLE = auto()
    PLACES = auto()
    COUNTS = auto()
    ABSOLUTE = auto()
    RELATIVE = auto()


@dataclass
class Message:
    kind: MessageKind
    headline: str = ""  # its first line
    from_torch: bool = False
    figures: dict[str, float] = field(default_factory=dict)  # the public ones, as printed
    dtype: str | None = None  # as printed
    default_dtype: str | None = None  # what the library's habits imply, if none is printed
    actual: PrintedArray | None = None
    expected: PrintedArray | None = None
    # Failing elements that are printed in full, as (actual, expected).
    pairs: tuple[tuple[complex, complex], ...] = ()
    worst_abs_at: tuple[int, ...] | None = None
    worst_rel_at: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None
    failing_share: float | None = None  # where it is printed in place of the counts
    ulp: float | None = None  # the largest error, where the library counted it so
    non_finite: bool = False  # NaN or infinity on one side only
    in_dtype: bool = False  # the maxima were computed in the arrays' dtype and printed in full
    step: float | None = None  # of the finite difference that `expected` came from
    detail: dict[str, str | float] = field(default_factory=dict)  # what only one form has

    def note(self, **texts: str | None) -> None:
        """Keep the figures that were found."""
        for name, text in texts.items():
            if text is not None:
                is_count = name in ("mismatched", "total")
                self.figures.setdefault(name, int(text) if is_count else PrintedFloat(text))

    @property
    def plain_figures(self) -> dict[str, float]:
        return {name: x if type(x) is int else float(x) for name, x in self.figures.items()}

    @property
    def is_numerical(self) -> bool:
        return self.kind not in (
            MessageKind.ASSERTION,
            MessageKind.EXCEPTION,
            MessageKind.CRASH,
            MessageKind.UNREAD,
            MessageKind.NO_PASS,
            MessageKind.CUT_SHORT,
        )

    @property
    def richness(self) -> int:
        """Of two printings of one message, the less abridged has more."""
        shown = sum(len(each.elements) for each in (self.actual, self.expected) if each)
        return len(self.figures) + len(self.pairs) + len(self.detail) + shown

    @property
    def share(self) -> float | None:
        """Of the elements, those that failed."""
        if self.figures.get("total") and "mismatched" in self.figures:
            return self.figures["mismatched"] / self.figures["total"]
        return self.failing_share


@dataclass(frozen=True)
class Parser:
    """One library's format of message."""

    # Takes the message with its white space collapsed, and declines another's with None.
    read: Callable[[str], Message | None]
    # The pattern with which each part starts. Not needed if the message is always an exception's.
    parts: Mapping[MessagePart, str] = field(default_factory=dict)
    # Plain words, of which each part holds one. They are ten times as quick to search for.
    hints: tuple[str, ...] = ()
    # Words that make a line of a long log worth reading, if the message can stand without an
    # exception or a failed test's name. Each starts with a rare character, such as a capital.
    cues: tuple[str, ...] = ()
    from_torch: bool = False
