"""Failing tests, listed so that the next run can leave them out."""

from .entry import Entry
from .grouping import members_of
from .identity import Identity

_CATEGORY = "op_ut"  # torch-xpu-ops's name for its operator tests, where this list comes from
STANDS_FOR = "pytorch_test"  # in the extras of a sweep's failure: the test to skip for it


def case_list(entries: list[Entry]) -> tuple[str, list[str]]:
    """`category,class,test` lines, and the tests whose module and class are unknown."""
    lines, left_out = ["Cases:"], []
    for entry, identity in _failing(entries):
        given = entry.verdict.evidence.get("case")
        if isinstance(given, str) and given.isprintable():
            lines.append(given)
        elif identity.scope and entry.test.isprintable():
            lines.append(f"{_CATEGORY},{'.'.join(identity.scope)},{identity.name}")
        else:
            left_out.append(entry.test)
    return _text(lines), left_out


def deselect_list(entries: list[Entry]) -> tuple[str, list[str]]:
    """Arguments for `pytest @FILE`, and the tests whose file is unknown."""
    lines, left_out = [], []
    for entry, identity in _failing(entries):
        if identity.file and entry.test.isprintable():
            lines.append(f"--deselect={identity}")
        else:
            left_out.append(entry.test)
    return _text(lines), left_out


def _failing(entries: list[Entry]) -> list[tuple[Entry, Identity]]:
    failing = (entry for members in members_of(entries).values() for entry in members)
    return [
        (entry, Identity.parse(str(entry.extras.get(STANDS_FOR, entry.test)))) for entry in failing
    ]


def _text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))
