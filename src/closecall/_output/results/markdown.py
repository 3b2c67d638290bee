"""Groups as Markdown, for an issue or a CI summary.

Whatever may come from a log stands in code, where no link, mention or tag is live.
"""

import re
from collections.abc import Iterable, Iterator

from ..._messages.registry import count
from .digest import Digest, Section
from .writing import printable

_MAX_LENGTH = 60_000  # GitHub takes 65,536 characters in an issue
_MAX_ROWS, _MAX_TESTS = 100, 50


def as_markdown(digest: Digest, remarks: Iterable[str] = (), command: str = "triage") -> str:
    """`remarks` are warnings and problems, which a reader of the page must see too."""
    parts = [f"## closecall {command}", *map(_escaped, (digest.headline, *digest.coverage))]
    if told := [printable(remark) for remark in remarks]:
        parts += ["**Not everything could be used:**", _block(_first(told))]
    if digest.sections:
        parts.append("\n".join(_table(digest.sections)))
    if digest.fixed:
        parts.append(_folded(f"{len(digest.fixed):,} fixed, or not in these logs", digest.fixed))
    room = _MAX_LENGTH - sum(map(len, parts))
    for number, section in enumerate(digest.sections, 1):
        text = _section(number, section)
        room -= len(text)
        if room < 0:
            parts.append(f"Groups from {number} on are left out for length; `--json` has them.")
            break
        parts.append(text)
    return "\n\n".join(parts) + "\n"


def _table(sections: list[Section]) -> Iterator[str]:
    yield "| # | Tests | Confidence | Group |\n|--:|--:|---|---|"
    for number, section in enumerate(sections[:_MAX_ROWS], 1):
        name = _code(section.name).replace("|", "\\|")
        yield f"| {number} | {len(section.tests):,} | {_escaped(section.confidence)} | {name} |"
    if len(sections) > _MAX_ROWS:
        yield f"| | | | and {count(len(sections) - _MAX_ROWS, 'more group')} |"


def _section(number: int, section: Section) -> str:
    rows = [f"{label + ':':11}{text}" for label, text in section.rows]
    tests = _folded(count(len(section.tests), "test"), section.tests)
    return f"### {number}. {_code(section.name)}\n\n{_block([section.summary, *rows])}\n\n{tests}"


def _folded(title: str, tests: list[str]) -> str:
    return f"<details><summary>{title}</summary>\n\n{_block(_first(tests))}\n\n</details>"


def _first(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _MAX_TESTS:,} more"] if len(lines) > _MAX_TESTS else []
    return lines[:_MAX_TESTS] + more


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(lines: list[str]) -> str:
    text = "\n".join(lines)
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&@#~$!]", lambda found: f"&#{ord(found[0])};", text)
