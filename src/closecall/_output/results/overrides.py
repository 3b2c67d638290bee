"""`toleranceOverride` entries for the ops of a sweep that are right, and would fail as they are."""

from collections import defaultdict
from typing import Any

from .entry import Entry
from .root_causes import is_swept
from .writing import printable

Override = dict[str, Any]
# After one of these, a wider tolerance might only hide the fault.
_DOUBTS = ("bug", "precision-loss", "undecided")


def overrides(entries: list[Entry]) -> list[Override]:
    """One for each op and dtype; and one apart for the large samples, which OpInfo lacks."""
    swept = [(_subject(entry), entry) for entry in entries if is_swept(entry)]
    doubted = {subject for subject, entry in swept if entry.verdict.kind in _DOUBTS}
    needs = defaultdict(list)
    for subject, entry in swept:
        if entry.verdict and entry.verdict.tolerance and subject not in doubted:
            is_large = not str(entry.extras.get("sample")).isdigit()
            needs[*subject, "large" if is_large else "opinfo"].append(entry.verdict.tolerance)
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


def _subject(entry: Entry) -> tuple[str, str, str | None]:
    target, _, rest = entry.test.partition("/")
    return target, rest.partition("/")[0], entry.dtype
