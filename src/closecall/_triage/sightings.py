"""One printing of a failure, and whether two printings can be of the same one."""

from dataclasses import dataclass, field, replace

from .._output.results.entry import TestId
from .context import Context
from .message import Form, Message
from .numbers import Values

# Failures that share a name or a figure and still differ are rare. This bounds the work if not.
MAX_COMPARED = 200


@dataclass(eq=False)
class Sighting:
    log: str
    line: int | None
    test: TestId | None = None  # as a runner or a list gave it, never as guessed
    message: Message | None = None
    raised: Message | None = None  # the last exception of a chain, which a summary repeats
    context: Context = field(default_factory=Context)
    is_listed: bool = False  # in a summary, a status line or a case list
    case: str | None = None  # its line in a case list; empty if only its name was quoted
    is_stray: bool = False  # a mention in passing, or a piece that lacks its start
    in_whole_run: bool = False  # a runner reported it, and nobody cut or pasted that
    leader: "Sighting | None" = None  # of a case: the report that it is listed with
    merged_into: "Sighting | None" = None

    @property
    def final(self) -> "Sighting":
        sighting = self
        while sighting.merged_into:
            sighting = sighting.merged_into
        return sighting

    def agrees_with(self, other: "Sighting") -> bool:
        ours, theirs = self.raised or self.message, other.raised or other.message
        return agree(self.message, other.message) or (
            agree(ours, theirs) and not all(each.has_numbers for each in (self, other))
        )

    @property
    def has_numbers(self) -> bool:
        return bool(self.message and self.message.is_numerical)

    def absorb(self, other: "Sighting") -> None:
        other.merged_into = self
        if self.test and other.test and self.test.matches(other.test):
            self.test = self.test.fuller(other.test)
        self.test = self.test or other.test
        if worth(other.message) > worth(self.message):
            self.message, self.log, self.line = other.message, other.log, other.line
        self.raised = self.raised or other.raised
        self.context.add(other.context)
        self.case = self.case or (self.case if other.case is None else other.case)
        self.leader = other.leader or self.leader
        self.in_whole_run |= other.in_whole_run

    def complete_with(self, piece: "Sighting") -> None:
        """Add the figures of another piece of the same message."""
        if self.message and piece.message:
            figures = piece.message.figures | self.message.figures
            piece.merged_into, self.message = self, replace(self.message, figures=figures)


def worth(message: Message | None) -> tuple[int, ...]:
    """Of two printings of one failure, the one that tells more has the greater."""
    if message is None:
        return ()
    is_vague = message.form is Form.ASSERTION
    return message.is_numerical, not is_vague, message.richness, len(message.headline)


def agree(first: Message | None, second: Message | None) -> bool:
    """Whether nothing in them shows two different failures. Either may be cut short."""
    if first is None or second is None:
        return True
    if not (first.is_numerical and second.is_numerical):
        return _starts_alike(first, second)
    shared = first.figures.keys() & second.figures.keys()
    details = (first.detail.keys() & second.detail.keys()) - {"mode"}
    return (
        first.form is second.form
        and all(str(first.figures[name]) == str(second.figures[name]) for name in shared)
        and all(str(first.detail[name]) == str(second.detail[name]) for name in details)
        and (
            first.detail.get("mode") != second.detail.get("mode")
            or (_alike(first.actual, second.actual) and _alike(first.expected, second.expected))
        )
    )


def reason(message: Message) -> str:
    """Its headline without the class, which PyTorch changes as it passes an exception on."""
    headline = message.headline.removesuffix("...")
    named, colon, rest = headline.partition(":")
    return rest.strip() if colon and " " not in named else headline


def _starts_alike(first: Message, second: Message) -> bool:
    headlines = [each.headline.removesuffix("...") for each in (first, second)]
    reasons = [reason(first), reason(second)]
    shorter, longer = sorted(headlines, key=len)
    if longer.startswith(shorter):
        return True
    shorter, longer = sorted(reasons, key=len)
    return bool(shorter) and longer.startswith(shorter)


def _alike(first: Values | None, second: Values | None) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first.elements, second.elements, strict=False)
    return all(a == b or (a != a and b != b) for a, b in pairs)
