"""What `closecall compare` prints: one array in full, or a table and its worst."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from .._core.finding import severity
from .._messages import compare as words
from .._messages.registry import count
from .._messages.report import headline
from .._output.results.entry import Entry
from .._output.results.outcome import Outcome
from .._output.results.writing import printable

# About two screens. The JSON and the page list everything.
_MAX_ROWS, _MAX_IN_FULL = 40, 3


def as_text(outcome: Outcome) -> str:
    entries = outcome.entries
    if len(entries) == 1:
        # Beside a problem, it would not be clear which array this is.
        name = [printable(entries[0].test)] if outcome.problems else []
        lines = [*name, *_in_full(entries[0])]
    else:
        lines = list(_overview(entries)) if entries else []
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _in_full(entry: Entry) -> Iterator[str]:
    agreement = entry.extras["agreement"]
    yield from map(printable, str(entry.verdict).split("\n"))
    for label, text in words.rows(agreement, entry.verdict.kind):
        yield f"  {label + ':':11}{text}"
    if table := words.magnitude_table(agreement):
        yield ""
        yield from _aligned(table, "<>>>")


def _overview(entries: list[Entry]) -> Iterator[str]:
    yield f"closecall: {words.tally([entry.verdict.kind for entry in entries])}"
    names = [printable(name) for name in words.short_names([entry.test for entry in entries])]
    # The very first, then the first of the worst: in a model, one fault spoils all that follow.
    ranked = sorted(range(len(entries)), key=lambda n: severity(entries[n].verdict.kind))
    failed = [place for place in ranked if not entries[place].verdict]
    failed.sort(key=min(failed, default=0).__ne__)
    listed = sorted(ranked if len(entries) <= _MAX_ROWS else (failed or ranked)[:_MAX_ROWS])
    table = [
        (headline(asdict(entry.verdict)), words.bits(entry.extras["agreement"]), names[place])
        for place, entry in ((place, entries[place]) for place in listed)
    ]
    yield ""
    yield from _aligned([("verdict", "bits", "array"), *table], "<><")
    if len(listed) < len(entries):
        yield f"  and {count(len(entries) - len(listed), 'more array')}"
    for place in sorted(failed[:_MAX_IN_FULL]):
        yield f"\n{printable(entries[place].test)}"
        yield from _told(entries[place])
    if len(listed) < len(entries) or len(failed) > _MAX_IN_FULL:
        yield "\n--html FILE draws the errors, and --json has every array in full."


def _aligned(table: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(row, sides, widths, strict=True)
        yield "  " + "  ".join(f"{text:{side}{width}}" for text, side, width in cells)
