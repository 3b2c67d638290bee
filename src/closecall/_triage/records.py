"""One printing of a failure with its context, and whether two can be of the same failure."""

import re
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from .._output.results.entry import TestId
from .message import Message, MessageKind, PrintedArray
from .runners import NODE

# Failures that share a name or a figure and still differ are rare. This bounds the work if not.
MAX_COMPARED = 200


class NameSource(IntEnum):
    """Where a test's name was seen, from the least sure to the surest."""

    PROSE = auto()
    CLASS = auto()
    FRAME = auto()  # it lacks the parameters
    NODE = auto()
    METHOD = auto()
    COMMAND = auto()  # PyTorch's "To execute this test", or xdist's report of a crash


_NAMES = {
    NameSource.METHOD: re.compile(r"self = <([\w.-]{1,300}) testMethod=(\w+)"),
    NameSource.NODE: re.compile(rf"(?<![\w./\\-])(?=[\w./\\:-]{{1,300}}\.py::)({NODE})"),
    NameSource.FRAME: re.compile(r"(?:\bin|\bdef) (test(?!_wrapper\b|PartExecutor)\w*)(?:\(|$)"),
    NameSource.CLASS: re.compile(r"self = <([\w.-]{1,300}) object"),
    NameSource.PROSE: re.compile(
        r"(?<![\w/\\.-])((?:[A-Z]\w*\.)?test(?!_wrapper\b|Method|PartExec)[_A-Z]\w+\b(?:\[\S{1,500}\])?)(?![./\\]\w|\()"
    ),
}
_COMMAND = re.compile(
    r"base repo dir:\s+((?:\w+=\S+\s+){0,10})python3? (\S+\.py) (?:-k )?((?:\w+\.)?test\w*)"
)
_CRASHED = re.compile(r"crashed while running '(.{1,2000}::.{1,2000})'")
_SAMPLE = re.compile(
    r"Caused by \w+ input at index \d+: \w+\(input=(?:TensorList\[)?Tensor\[([^\]]{0,300})\]"
)
_DTYPE = re.compile(r"(?:^|, )dtype += (?:torch\.|<class '(?:jax\.)?numpy\.|dtype\('|')(\w+)")
_DEVICE = re.compile(r"(?:^|, )device += (?:device\(type=)?'([a-z]+)")
_VERDICT = re.compile(r"closecall: ([a-z-]+)(?:, ([a-z\d-]+))?(?: \((firm|likely)\))?$")
_MAX_LOOKED_AT = 5000  # characters of a line, from its end, which is nearest to the message


class PrintedVerdict(NamedTuple):
    """What closecall's plugin left in a log."""

    kind: str
    cause: str | None
    firm: bool = False
    summary: str = ""


@dataclass
class FailureContext:
    """What the lines around a message tell of its test."""

    names: dict[NameSource, TestId] = field(default_factory=dict)
    dtype: str | None = None
    device: str | None = None
    environment: str = ""  # that PyTorch printed for running the failing sample alone
    verdict: PrintedVerdict | None = None

    def read_line(self, line: str) -> None:
        line = line[-_MAX_LOOKED_AT:]
        if " = " in line:
            if found := _DTYPE.search(line):
                self.dtype = found[1]
            if found := _DEVICE.search(line):
                self.device = found[1]
        if "test" in line or "self = <" in line:
            self.names |= _name_in(line)
        if self.verdict and not self.verdict.summary:
            self.verdict = self.verdict._replace(summary=line.strip())
        elif "closecall: " in line and (found := _VERDICT.search(line)):
            self.verdict = PrintedVerdict(found[1], found[2], firm=found[3] == "firm")

    def read_message(self, text: str) -> None:
        """PyTorch appends the sample that failed, and a command."""
        if "base repo dir" in text and (found := _COMMAND.search(text)):
            node = TestId.parse(f"{found[2]}::{found[3].replace('.', '::')}")
            self.names[NameSource.COMMAND] = TestId(node.name, node.classes, node.file)
            self.environment = " ".join(re.findall(r"\bPYTORCH_\w+=\w+", found[1]))
        if "crashed while" in text and (found := _CRASHED.search(text)):
            self.names[NameSource.COMMAND] = TestId.parse(found[1])
        if "Caused by" in text and (found := _SAMPLE.search(text)):
            if dtype := re.search(r"dtype=torch\.(\w+)", found[1]):
                self.dtype = dtype[1]
            if device := re.search(r"device=\W*([a-z]+)", found[1]):
                self.device = device[1]

    def add(self, other: "FailureContext") -> None:
        """Take from it what is still unknown."""
        self.names = other.names | self.names
        self.dtype, self.device = self.dtype or other.dtype, self.device or other.device
        self.environment = self.environment or other.environment
        self.verdict = self.verdict or other.verdict

    @property
    def likeliest_test(self) -> TestId | None:
        return self.names[max(self.names)] if self.names else None


@lru_cache(maxsize=1024)
def _name_in(line: str) -> dict[NameSource, TestId]:
    for source, pattern in _NAMES.items():
        if found := pattern.search(line):
            if source is NameSource.METHOD:
                return {source: TestId.within(found[1], found[2])}
            return {
                source: TestId(found[1]) if source is NameSource.CLASS else TestId.parse(found[1])
            }
    return {}


@dataclass(eq=False)
class FailureRecord:
    """One printing of a failure: a traceback, a line of a summary, or an entry of a list."""

    log: str
    line: int | None
    test: TestId | None = None  # as a runner or a list gave it, never as guessed
    message: Message | None = None
    raised: Message | None = None  # the last exception of a chain, which a summary repeats
    context: FailureContext = field(default_factory=FailureContext)
    is_listed: bool = False  # in a summary, a status line or a case list
    case: str | None = None  # its line in a case list; empty if only its name was quoted
    is_fragment: bool = False  # a mention in passing, or a piece that lacks its start
    is_unraised: bool = False  # a harness printed it, and no runner need have counted it
    in_whole_run: bool = False  # a runner reported it, and nobody cut or pasted that
    listed_with: "FailureRecord | None" = None  # of a case: the report that it is listed with
    merged_into: "FailureRecord | None" = None

    @property
    def final(self) -> "FailureRecord":
        record = self
        while record.merged_into:
            record = record.merged_into
        return record

    def agrees_with(self, other: "FailureRecord") -> bool:
        ours, theirs = self.raised or self.message, other.raised or other.message
        return agree(self.message, other.message) or (
            agree(ours, theirs) and not all(each.has_numbers for each in (self, other))
        )

    @property
    def has_numbers(self) -> bool:
        return bool(self.message and self.message.is_numerical)

    def merge(self, other: "FailureRecord") -> None:
        other.merged_into = self
        if self.test and other.test and self.test.matches(other.test):
            self.test = self.test.fuller(other.test)
        self.test = self.test or other.test
        if completeness(other.message) > completeness(self.message):
            self.message, self.log, self.line = other.message, other.log, other.line
        self.raised = self.raised or other.raised
        self.context.add(other.context)
        self.case = self.case or (self.case if other.case is None else other.case)
        self.listed_with = other.listed_with or self.listed_with
        self.in_whole_run |= other.in_whole_run

    def complete_with(self, piece: "FailureRecord") -> None:
        """Add the figures of another piece of the same message."""
        if self.message and piece.message:
            figures = piece.message.figures | self.message.figures
            piece.merged_into, self.message = self, replace(self.message, figures=figures)


def completeness(message: Message | None) -> tuple[int, ...]:
    """Of two printings of one failure, the one that tells more has the greater."""
    if message is None:
        return ()
    is_vague = message.kind in (MessageKind.ASSERTION, MessageKind.UNREAD)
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
        first.kind is second.kind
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


def _alike(first: PrintedArray | None, second: PrintedArray | None) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first.elements, second.elements, strict=False)
    return all(a == b or (a != a and b != b) for a, b in pairs)
