"""`closecall compare`: two files or two folders of dumps, and no program."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._arrays.compare.agreement import agreement
from .._arrays.compare.pair import compare_arrays
from .._arrays.io.pairing import Pairing, listing, pair_arrays
from .._arrays.io.raw import Raw, parse_dtype, parse_shape
from .._arrays.windows import Sides
from .._core.errors import InputError
from .._core.finding import Finding
from .._core.progress import Progress, counted
from .._output.results.entry import Entry
from .._output.results.outcome import Outcome
from .._precision import Precision, parse_precision
from .._verdict import render
from . import dumps
from .pages import open_page, save_page

if TYPE_CHECKING:
    from .._output.html.page import Page


@dataclass(frozen=True)
class Options:
    dtype: str | None = None
    shape: str | None = None
    precision: str | None = None
    html: Path | None = None


def run(outcome: Outcome, actual: Path, expected: Path, options: Options) -> None:
    with outcome.using(options.precision):
        contract = parse_precision(options.precision).declared
    raw = _raw(outcome, options, is_for_one_pair=not actual.is_dir())
    if outcome.problems:
        return
    pairs = dumps.file_pairs(outcome, actual, expected)
    inputs = [actual, expected, *(path for pair in pairs for path in pair)]
    page = open_page(outcome, options.html, inputs, f"{actual} against {expected}", False)
    comparison = _FileComparison(outcome, contract, raw, page)
    for pair in counted(pairs, len(pairs), "file"):
        try:
            comparison.add_files(*pair)
        except Exception as error:  # noqa: BLE001 - reported, and the other files are still read
            outcome.add_crash(error)
            crash = outcome.problems.pop()
            outcome.add_problem(pair[0], f"{pair[0]}: {crash.message}")
    save_page(outcome, options.html, page)


def _raw(outcome: Outcome, options: Options, is_for_one_pair: bool) -> Raw | None:
    shape = None
    with outcome.using(options.shape):
        shape = None if options.shape is None else parse_shape(options.shape)
        if options.dtype is None and shape is not None:
            raise InputError("--shape is for raw bytes, which need --dtype too")
    with outcome.using(options.dtype):
        if options.dtype is not None:
            return Raw(parse_dtype(options.dtype), shape, is_for_one_pair)
    return None


@dataclass(frozen=True)
class _FileComparison:
    outcome: Outcome
    contract: Precision
    raw: Raw | None
    page: "Page | None"

    def add_files(self, actual: Path, expected: Path) -> None:
        outcome, loaded = self.outcome, []
        reported = len(outcome.entries) + len(outcome.problems)
        for path in (actual, expected):
            with outcome.using(path), Progress(f"opening {path}"):
                loaded.append(dumps.load(path, self.raw))
        if len(loaded) < 2:
            return
        with outcome.using(actual):
            pairing = pair_arrays(*loaded)
            for pair in dumps.array_pairs(outcome, loaded[0], loaded[1], pairing, self.raw):
                with Progress(f"comparing {pair.test}"):
                    self._add_arrays(pair)
            if pairing.missing or pairing.extra:
                verdict = render(_unpaired(pairing).under(self.contract))
                self._add(Entry(str(actual), verdict), None)
            if len(outcome.entries) + len(outcome.problems) == reported:
                raise InputError(f"{actual} holds no arrays")

    def _add_arrays(self, pair: dumps.ArrayPair) -> None:
        finding = compare_arrays(pair.actual, pair.expected, self.contract, pair.key)
        sides = None if finding.cause == "shape" else Sides(pair.actual, pair.expected)
        extras = {"agreement": sides and agreement(sides)}
        verdict = render(finding.with_facts(saved=True))
        self._add(Entry(pair.test, verdict, pair.actual.dtype.name, extras=extras), sides)

    def _add(self, entry: Entry, sides: Sides | None) -> None:
        self.outcome.entries.append(replace(entry, extras={"agreement": None} | entry.extras))
        if self.page:
            from .._output.html.errors import of_arrays

            field = partial(of_arrays, sides, self.contract) if sides and sides.size else None
            self.page.offer(len(self.outcome.entries) - 1, entry, field)


def _unpaired(pairing: Pairing) -> Finding:
    facts = {"missing": listing(pairing.missing), "extra": listing(pairing.extra)}
    return Finding("bug", "shape", "unpaired_arrays", facts, firm=True)
