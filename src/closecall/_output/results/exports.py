"""What a test suite takes over from a result: tests to skip, and tolerances to override."""

from collections import defaultdict
from typing import Any

from .entry import Entry, TestId
from .grouping import members_of
from .root_causes import is_swept
from .writing import printable

_CATEGORY = "op_ut"  # torch-xpu-ops's name for its operator tests, where this list comes from
STANDS_FOR = "pytorch_test"  # in the extras of a sweep's failure: the test to skip for it
Override = dict[str, Any]
# After one of these, a wider tolerance might only hide the fault.
_DOUBTS = ("bug", "precision-loss", "undecided")


def case_list(entries: list[Entry]) -> tuple[str, list[str]]:
    """`category,class,test` lines, and the tests whose module and class are unknown."""
    lines, left_out = ["Cases:"], []
    for entry, test_id in _failing(entries):
        given = entry.verdict.evidence.get("case")
        if isinstance(given, str) and given.isprintable():
            lines.append(given)
        elif test_id.scope and entry.test.isprintable():
            lines.append(f"{_CATEGORY},{'.'.join(test_id.scope)},{test_id.name}")
        else:
            left_out.append(entry.test)
    return _text(lines), left_out


def deselect_list(entries: list[Entry]) -> tuple[str, list[str]]:
    """Arguments for `pytest @FILE`, and the tests whose file is unknown."""
    lines, left_out = [], []
    for entry, test_id in _failing(entries):
        if test_id.file and entry.test.isprintable():
            lines.append(f"--deselect={test_id}")
        else:
            left_out.append(entry.test)
    return _text(lines), left_out


def _failing(entries: list[Entry]) -> list[tuple[Entry, TestId]]:
    failing = (entry for members in members_of(entries).values() for entry in members)
    return [
        (entry, TestId.parse(str(entry.extras.get(STANDS_FOR, entry.test)))) for entry in failing
    ]


def _text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))


def overrides(entries: list[Entry]) -> list[Override]:
    """One for each op and dtype; and one apart for the large samples, which OpInfo lacks."""
    swept = [(_op_and_dtype(entry), entry) for entry in entries if is_swept(entry)]
    doubted = {subject for subject, entry in swept if entry.verdict.kind in _DOUBTS}
    needs = defaultdict(list)
    for subject, entry in swept:
        if entry.verdict and entry.verdict.tolerance and subject not in doubted:
            is_large = not str(entry.extras.get("sample")).isdigit()
            needs[(*subject, "large" if is_large else "opinfo")].append(entry.verdict.tolerance)
    found = []
    for (target, op, dtype, samples), tolerances in needs.items():
        atol, rtol = max(t.atol for t in tolerances), max(t.rtol for t in tolerances)
        code = f"toleranceOverride({{torch.{dtype}: tol(atol={atol:.2g}, rtol={rtol:.2g})}})"
        names = {"target": target, "op": op, "dtype": dtype, "samples": samples}
        found.append(names | {"atol": atol, "rtol": rtol, "code": code})
    return found


def override_list(entries: list[Entry]) -> str:
    lines = []
    for each in overrides(entries):
        remark = "; only for samples far larger than OpInfo's" * (each["samples"] == "large")
        lines += [f"# {each['op']} on {each['target']}{remark}", f"{each['code']},"]
    return "".join(f"{printable(line)}\n" for line in lines or ["# No op needs an override."])


def _op_and_dtype(entry: Entry) -> tuple[str, str, str | None]:
    target, _, rest = entry.test.partition("/")
    return target, rest.partition("/")[0], entry.dtype
