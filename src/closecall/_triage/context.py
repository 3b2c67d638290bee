"""What the lines around a message tell of its test."""

import re
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import lru_cache

from .._output.results.entry import TestId
from .runners import NODE


class Clue(IntEnum):
    """Where a test's name was seen, from the least sure to the surest."""

    PROSE = auto()
    CLASS = auto()
    FRAME = auto()  # it lacks the parameters
    NODE = auto()
    METHOD = auto()
    COMMAND = auto()  # PyTorch's "To execute this test", or xdist's report of a crash


_NAMES = {
    Clue.METHOD: re.compile(r"self = <([\w.-]{1,300}) testMethod=(\w+)"),
    Clue.NODE: re.compile(rf"(?<![\w./\\-])(?=[\w./\\:-]{{1,300}}\.py::)({NODE})"),
    Clue.FRAME: re.compile(r"(?:\bin|\bdef) (test(?!_wrapper\b|PartExecutor)\w*)(?:\(|$)"),
    Clue.CLASS: re.compile(r"self = <([\w.-]{1,300}) object"),
    Clue.PROSE: re.compile(
        r"(?<![\w/\\.-])((?:[A-Z]\w*+\.)?test(?!_wrapper\b|Method|PartExec)[_A-Z]\w++(?:\[\S{1,500}\])?)(?![./\\]\w|\()"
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


@dataclass
class Context:
    names: dict[Clue, TestId] = field(default_factory=dict)
    dtype: str | None = None
    device: str | None = None
    environment: str = ""  # that PyTorch printed for running the failing sample alone
    judged: tuple[str, str | None, str | None] | None = None  # closecall's own verdict
    judged_summary: str = ""

    def read_line(self, line: str) -> None:
        line = line[-_MAX_LOOKED_AT:]
        if " = " in line:
            if found := _DTYPE.search(line):
                self.dtype = found[1]
            if found := _DEVICE.search(line):
                self.device = found[1]
        if "test" in line or "self = <" in line:
            self.names |= _name_in(line)
        if self.judged and not self.judged_summary:
            self.judged_summary = line.strip()
        elif "closecall: " in line and (found := _VERDICT.search(line)):
            self.judged, self.judged_summary = (found[1], found[2], found[3]), ""

    def read_message(self, text: str) -> None:
        """PyTorch appends the sample that failed, and a command."""
        if "base repo dir" in text and (found := _COMMAND.search(text)):
            node = TestId.parse(f"{found[2]}::{found[3].replace('.', '::')}")
            self.names[Clue.COMMAND] = TestId(node.name, node.classes, node.file)
            self.environment = " ".join(re.findall(r"\bPYTORCH_\w+=\w+", found[1]))
        if "crashed while" in text and (found := _CRASHED.search(text)):
            self.names[Clue.COMMAND] = TestId.parse(found[1])
        if "Caused by" in text and (found := _SAMPLE.search(text)):
            if dtype := re.search(r"dtype=torch\.(\w+)", found[1]):
                self.dtype = dtype[1]
            if device := re.search(r"device=\W*([a-z]+)", found[1]):
                self.device = device[1]

    def add(self, other: "Context") -> None:
        """Take from it what is still unknown."""
        self.names = other.names | self.names
        self.dtype, self.device = self.dtype or other.dtype, self.device or other.device
        self.environment = self.environment or other.environment
        if not self.judged:
            self.judged, self.judged_summary = other.judged, other.judged_summary

    @property
    def likeliest_test(self) -> TestId | None:
        return self.names[max(self.names)] if self.names else None


@lru_cache(maxsize=1024)
def _name_in(line: str) -> dict[Clue, TestId]:
    for clue, pattern in _NAMES.items():
        if found := pattern.search(line):
            if clue is Clue.METHOD:
                return {clue: TestId.within(found[1], found[2])}
            return {clue: TestId(found[1]) if clue is Clue.CLASS else TestId.parse(found[1])}
    return {}
