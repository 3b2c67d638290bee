"""Failures sorted into probable causes.

A group's name says what its members share, and depends on nothing else. So results that were
grouped apart can be merged, and a baseline's groups mean the same as today's.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from ..._core.finding import severity
from .entry import Entry, TestId

SHARED_WITH_CPU = "shared_with_cpu"  # the key in an entry's extras
PRIMITIVES = "primitives"  # likewise: the ATen ops of a sweep's sample
# Each is matched against whole words of a name, in lower case with underscores between them.
_FAMILIES = {
    "convolutions": r"conv(olution)?(_?transpose)?(\dd)?",
    "matrix products": (
        r"(add|badd)?b?mm|(add)?mv|addr|r?matmul|gemm|(bi)?linear|einsum|(tensor|v|vec)?dot"
        r"|multi_?head_?attention"
    ),
    "attention": r"attention|attn|sdpa",
    "Fourier transforms": r"i?[rh]?fft[2n]?|i?stft",
    "factorisations": r"cholesky|lu|qr|svd(vals)?|eig(vals)?h?|(tensor)?(solve|inv)|pinv|lstsq",
    "pooling": r"(avg|max|lp)_?(un)?pool(\dd)?",
    "resampling": r"interpolate|upsample|grid_sampler?",
}
_PATTERNS = {
    family: re.compile(rf"(?<![a-z0-9])(?:{words})(?![a-z0-9])")
    for family, words in _FAMILIES.items()
}


@dataclass(frozen=True)
class Group:
    name: str
    kind: str
    cause: str | None
    summary: str  # that of its first test
    tests: tuple[str, ...]  # the one with the worst verdict and the best evidence comes first

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "tests": list(self.tests)}


def group(entries: list[Entry]) -> tuple[list[Entry], list[Group]]:
    """The entries, in their order, with `group` set on each failure; and the groups, worst first.

    An entry that has a group keeps it. One whose evidence names another test under "follows"
    joins that test's group.
    """
    names = [(entry.group or _name(entry)) if entry.is_failure else None for entry in entries]
    by_test = {entry.test: name for entry, name in zip(entries, names, strict=True)}
    placed = [
        replace(entry, group=entry.group or by_test.get(_leader(entry) or "") or name)
        for entry, name in zip(entries, names, strict=True)
    ]
    members = members_of(placed)
    return placed, [_summed_up(name, members[name]) for name in members]


def members_of(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Grouped entries by their group's name, in the order of the groups and of their tests."""
    members: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=_weight):
        if entry.group is not None and entry.is_failure:
            members.setdefault(entry.group, []).append(entry)

    def rank(name: str) -> tuple[bool, int, int, str]:
        first = members[name][0]
        return _is_shared(first), severity(first.verdict.kind), -len(members[name]), name

    return {name: members[name] for name in sorted(members, key=rank)}


def _weight(entry: Entry) -> tuple[bool, int, bool, int]:
    verdict, primitives = entry.verdict, entry.extras.get(PRIMITIVES)
    parts = len(primitives) if isinstance(primitives, list) else 0  # the plainest case first
    return _leader(entry) is not None, severity(verdict.kind), verdict.confidence != "firm", parts


def _summed_up(name: str, members: list[Entry]) -> Group:
    verdict = members[0].verdict
    tests = tuple(dict.fromkeys(entry.test for entry in members))
    return Group(name, verdict.kind, verdict.cause, verdict.summary, tests)


def _leader(entry: Entry) -> str | None:
    leader = entry.verdict.evidence.get("follows")
    return leader if isinstance(leader, str) else None


def _is_shared(entry: Entry) -> bool:
    return bool(entry.extras.get(SHARED_WITH_CPU))


def _name(entry: Entry) -> str:
    return group_name(entry, _subject(entry), entry.verdict.cause)


def group_name(entry: Entry, subject: str | None, cause: str | None) -> str:
    name = entry.verdict.kind + (f", {cause}" if cause else "")
    if subject:
        name += f": {subject}"
    return f"{name} (the CPU fails too)" if _is_shared(entry) else name


def _subject(entry: Entry) -> str | None:
    """What failures of one kind and cause must also share to have one origin."""
    verdict = entry.verdict
    if verdict.kind == "rounding":
        return entry.dtype
    if symptom := verdict.evidence.get("symptom"):
        return str(symptom)
    where = verdict.where
    if where and where.op:
        return where.op
    if where and where.file:
        return f"{PurePath(where.file).name}:{where.line}"
    subject = entry.op or _function(entry.test)
    if verdict.kind == "precision-loss":
        # One switch or one cast lowers the precision of ops that share nothing else.
        return family_of(subject)
    return (family_of(entry.op) if entry.op else None) or subject


def _function(test: str) -> str:
    """A test's name without its place and its parameters."""
    name = test.partition("[")[0].rpartition("::")[2]
    return re.sub(r"(_(b?float|complex|u?int)\d+)+$", "", name)


@lru_cache(maxsize=4096)
def family_of(op: str) -> str | None:
    name = op.lower()
    if re.search("interpolate|upsample", name):  # whose modes are called linear and bilinear
        return "resampling"
    return next((family for family, words in _PATTERNS.items() if words.search(name)), None)


def mark_shared_with_cpu(entries: list[Entry]) -> list[Entry]:
    """Mark each failure whose twin on the CPU fails in the same way."""
    on_cpu = {_trait(entry) for entry in entries if entry.is_failure and entry.device == "cpu"}

    def marked(entry: Entry) -> Entry:
        if entry.extras.get(SHARED_WITH_CPU) or not entry.is_failure:
            return entry
        is_shared = entry.device not in (None, "cpu") and bool(on_cpu) and _trait(entry) in on_cpu
        return replace(entry, extras=entry.extras | {SHARED_WITH_CPU: is_shared})

    return [marked(entry) for entry in entries]


def _trait(entry: Entry) -> tuple[object, ...]:
    verdict = entry.verdict
    symptom = str(verdict.evidence.get("symptom"))
    return TestId.parse(entry.test).on_any_device, verdict.kind, verdict.cause, symptom
