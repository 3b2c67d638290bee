"""Read every input, in whichever form it is, into sightings and earlier results."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO

from .._core.errors import InputError
from .._output.results.outcome import InputProblem, NotAResult, Outcome, parse_result
from .decoding import pieces
from .junit import is_junit, read_junit
from .prefilter import sift
from .runs import Runs
from .sightings import Sighting
from .sources import read_inputs
from .transcript import Transcript

_RESULT = re.compile(
    r'\s*\{\s*"(?:format_version|failures|passed|groups|audit|problems|fixed)"\s*:'
)


@dataclass
class Reading:
    sightings: list[Sighting] = field(default_factory=list)
    results: list[Outcome] = field(default_factory=list)  # closecall's own
    problems: list[InputProblem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read(self, given: list[str], skip: Collection[Path] = ()) -> None:
        read_inputs(given, self._read_log, self._complain, skip)

    def _complain(self, name: str, reason: str) -> None:
        self.problems.append(InputProblem(name, f"{name} {reason}"))

    def _read_log(self, name: str, stream: IO[bytes]) -> None:
        text = pieces(stream)
        head = next(text)
        runs = Runs(name)
        try:
            if not head:
                self.warnings.append(f"{name} is empty")
            elif is_junit(head):
                read_junit(name, chain([head], text), runs)
            elif _RESULT.match(head):
                self._read_result(name, "".join(chain([head], text)), runs)
            else:
                _read_text(name, chain([head], text), runs)
        finally:  # what came before any damage still counts
            runs.close()
            self.sightings += runs.sightings
            self.warnings += runs.warnings

    def _read_result(self, name: str, text: str, runs: Runs) -> None:
        try:
            self.results.append(parse_result(text))
        except NotAResult:
            _read_text(name, iter([text]), runs)


def read_result(file: str) -> Outcome:
    """An earlier result, which may be compressed or in UTF-16 as a log may."""
    results: list[Outcome] = []
    reasons: list[str] = []

    def refuse(name: str, reason: str) -> None:
        reasons.append(f"the baseline {name} {reason}")

    read_inputs([file], lambda _, stream: results.append(_parsed(stream)), refuse, ())
    if reasons:
        raise InputError(reasons[0])
    return Outcome([entry for result in results for entry in result.entries])


def _parsed(stream: IO[bytes]) -> Outcome:
    return parse_result("".join(pieces(stream)))


def _read_text(name: str, text: Iterator[str], runs: Runs) -> None:
    transcript = Transcript(name, runs)
    try:
        for number, line in sift(text, transcript.is_attentive):
            transcript.read(number, line)
    finally:
        transcript.end()
