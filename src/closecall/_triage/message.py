"""What one assertion or exception printed, whichever library printed it."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from .numbers import Printed, Values


class Form(Enum):
    VALUES = auto()  # two results differ
    JACOBIAN = auto()  # `actual` is the analytical one, and `expected` the numerical one
    NOT_REENTRANT = auto()
    ATTRIBUTE = auto()  # shapes or dtypes differ
    BOUND = auto()  # some measure of the error is over a limit
    ASSERTION = auto()  # an assertion that shows nothing we can use
    EXCEPTION = auto()
    CRASH = auto()
    UNREAD = auto()  # the log shows that something failed, in a form that no reader knows


class Stage(IntEnum):
    """The parts of a message, in the order of printing. An earlier part starts a new message."""

    EXCEPTION = auto()
    TITLE = auto()
    PLACES = auto()
    COUNTS = auto()
    ABSOLUTE = auto()
    RELATIVE = auto()


@dataclass
class Message:
    form: Form
    headline: str = ""  # its first line
    from_torch: bool = False
    figures: dict[str, float] = field(default_factory=dict)  # the public ones, as printed
    dtype: str | None = None  # as printed
    default_dtype: str | None = None  # what the library's habits imply, if none is printed
    actual: Values | None = None
    expected: Values | None = None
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
                self.figures.setdefault(name, int(text) if is_count else Printed(text))

    @property
    def is_numerical(self) -> bool:
        return self.form not in (Form.ASSERTION, Form.EXCEPTION, Form.CRASH, Form.UNREAD)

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
