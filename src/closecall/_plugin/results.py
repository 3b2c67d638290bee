"""What the second runs in one process found."""

from dataclasses import dataclass, field

from .._output.results.entry import Entry


@dataclass
class Results:
    verdicts: dict[str, Entry] = field(default_factory=dict)  # by the key of a failure's report
    audit: list[Entry] = field(default_factory=list)
    audited: int = 0  # comparisons
    not_audited: int = 0  # tests that ran out of time or memory, or that were never reached
    stopped: str | None = None  # why the rest of the failures have no verdict
