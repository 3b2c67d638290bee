"""What passes between pytest's process and the child that makes the second runs.

The child reads this before it collects, so nothing here imports NumPy or PyTorch.
"""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from .._core.finding import Finding
from .._output.results.entry import Entry
from .._precision import PrecisionSpec
from .._verdict import render
from .random_state import StartState
from .rerun.failure import Failure

# The files in the folder that the two share.
INVOCATION, JOB, MESSAGES, OUTPUT = "invocation", "job", "messages", "output"


@dataclass(frozen=True)
class Settings:
    precision: PrecisionSpec
    json: Path | None
    audits: bool
    seconds: float
    audit_seconds: float
    memory: float | None  # in bytes
    save: Path | None  # not checked early: a case that cannot be written must not stop the run


@dataclass
class Invocation:
    """How pytest was started, before any conftest.py changed the process."""

    pid: int
    args: list[str]
    argv: list[str]
    folder: Path
    environment: dict[str, str]
    path: list[str]
    plugins: dict[str, bytes]  # given to `pytest.main`, and pickled; empty if one cannot be
    at_import: dict[str, bytes]  # each library's generator before its first draw, pickled
    start_seconds: float = 0.0  # that a child gets to import and collect
    options: dict[str, Any] = field(default_factory=dict)  # as plugins have since resolved them
    workerinput: dict[str, Any] | None = None  # xdist's


@dataclass
class RerunTest:
    nodeid: str
    address: tuple[str, ...]
    start: StartState
    seconds: float
    inputs: dict[tuple[str, ...], int]  # checksums
    failures: list[Failure] = field(default_factory=list)  # none to audit; several for subtests


def address_of(item: pytest.Item) -> tuple[str, ...]:
    """Unlike its node id, which xdist may extend, it is the same in every process."""
    return str(item.path), *(node.name for node in item.listchain()[1:])


@dataclass(frozen=True)
class RerunJob:
    settings: Settings
    tests: list[RerunTest]
    libraries: list[str]  # a test may import one only when it runs, too late to intercept it
    memory: float
    audit_seconds: float  # those that are left
    torch_settings: list[Any] | None = None  # as the first run left them, such as TF32's switch


@dataclass(frozen=True)
class Step:
    """The child is starting on something, and is to be killed if it passes these limits."""

    pid: int  # on Windows, the process that was started may only be its launcher
    test: int | None  # None before the first; past the last when all is done
    seconds: float
    max_rss: float


@dataclass
class RerunResults:
    verdicts: dict[str, Entry] = field(default_factory=dict)  # by the key of a failure's report
    audit: list[Entry] = field(default_factory=list)
    audited: int = 0  # comparisons
    audit_notes: list[str] = field(default_factory=list)  # on tests whose second run went wrong
    passed: int = 0  # tests that are due an audit
    finished: int = 0  # those of them that have had it, or have a note
    stopped: str | None = None  # why the rest of the failures have no verdict

    def add(self, other: "RerunResults") -> None:
        self.verdicts |= other.verdicts
        self.audit += other.audit
        self.audited += other.audited
        self.audit_notes += other.audit_notes
        self.passed += other.passed
        self.finished += other.finished
        self.stopped = self.stopped or other.stopped


def undecided(message_id: str, **facts: Any) -> Finding:
    return Finding("undecided", None, message_id, facts)


def over_budget(what: str | None, seconds: float, memory: float) -> Finding:
    return undecided("over_budget", what=what, amount=memory / 1e9 if what == "memory" else seconds)


def entry_for(test: str, message: str, finding: Finding) -> Entry:
    """With the figures that the failure's message gives."""
    from .._triage.parsers import figures_in  # which a run without failures is spared

    return Entry(test, render(finding), figures=figures_in(message), failed=True)


class Channel:
    """A file that the child appends to. Unlike a pipe, it can be polled on every system."""

    def __init__(self, folder: Path) -> None:
        self._path, self._read = folder / MESSAGES, 0
        self._path.touch()

    def send(self, message: Step | RerunResults) -> None:
        data = pickle.dumps(message)
        with io.FileIO(self._path, "a") as file:  # a test may have mocked `open`
            file.write(len(data).to_bytes(8, "big") + data)

    def receive(self) -> Iterator[Step | RerunResults]:
        """Those that have arrived whole."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            while len(header := file.read(8)) == 8:
                if len(data := file.read(size := int.from_bytes(header, "big"))) < size:
                    return
                self._read = file.tell()
                yield pickle.loads(data)
