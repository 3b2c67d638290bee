"""What a command found, as text, as JSON and as an exit status."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._errors import InputError, describe
from .entry import Entry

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
        package = Path(__file__).parents[1]
        ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
        place = f"{Path(ours.filename).relative_to(package.parent).as_posix()}:{ours.lineno}"
        self.add_problem(None, f"internal error at {place} ({describe(error)}); please report it")
        self.crashed = True

    @property
    def status(self) -> int:
        if self.problems:
            return 3 if self.crashed else 2
        return 0 if all(entry.verdict for entry in self.entries) else 1

    def as_text(self) -> str:
        return "".join(f"{entry.verdict}\n" for entry in self.entries)

    def as_json(self) -> str:
        report = {
            "format_version": FORMAT_VERSION,
            "failures": [entry.to_dict() for entry in self.entries if not entry.verdict],
            "passed": [entry.to_dict() for entry in self.entries if entry.verdict],
            "groups": [],
            "audit": [],
            "problems": [asdict(problem) for problem in self.problems],
        }
        return json.dumps(report, indent=2, allow_nan=False) + "\n"
