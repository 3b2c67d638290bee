"""What a command found, as text, as JSON and as an exit status."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..._core.errors import InputError, describe
from ..._verdict import plain
from .entry import Entry
from .grouping import Group

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Problem:
    input: str | None  # as the user gave it; None if no input is at fault
    message: str


@dataclass
class Outcome:
    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    crashed: bool = False
    groups: list[Group] = field(default_factory=list)
    audit: list[dict[str, Any]] = field(default_factory=list)
    fixed: list[str] | None = None  # against a baseline: its failing tests that no longer are
    # Of a sweep: each sample that had no answer to judge by, and the tolerances that ops need.
    left_out: list[dict[str, str]] | None = None
    overrides: list[dict[str, Any]] | None = None

    @contextmanager
    def using(self, given: object) -> Iterator[None]:
        """Note an unusable input and go on, so that one run reports them all."""
        try:
            yield
        except InputError as error:
            self.add_problem(given, str(error))

    def add_problem(self, given: object, message: str) -> None:
        self.problems.append(Problem(None if given is None else str(given), message))

    def add_crash(self, error: Exception) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        package = Path(__file__).parents[2]
        ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
        place = f"{Path(ours.filename).relative_to(package.parent).as_posix()}:{ours.lineno}"
        self.add_problem(None, f"internal error at {place} ({describe(error)}); please report it")
        self.crashed = True

    @property
    def status(self) -> int:
        if self.problems:
            return 3 if self.crashed else 2
        return 1 if any(entry.is_failure for entry in self.entries) else 0

    def as_text(self) -> str:
        return "".join(f"{entry.verdict}\n" for entry in self.entries)

    def as_json(self) -> str:
        optional = {"fixed": self.fixed, "left_out": self.left_out, "overrides": self.overrides}
        report = {
            "format_version": FORMAT_VERSION,
            "failures": [entry.to_dict() for entry in self.entries if entry.is_failure],
            "passed": [entry.to_dict() for entry in self.entries if not entry.is_failure],
            "groups": [group.to_dict() for group in self.groups],
            "audit": plain(self.audit),
            "problems": [asdict(problem) for problem in self.problems],
            **{key: plain(value) for key, value in optional.items() if value is not None},
        }
        return json.dumps(report, indent=2, allow_nan=False) + "\n"
