"""Groups as a table, with the worst of them told in full.

Nothing is wrapped or cut, so that a test's name or a command can be copied.
"""

from collections.abc import Iterator

from ..._messages.registry import count
from .digest import Digest, Section

# A few screens. The JSON has everything.
_MAX_ROWS, _MAX_SECTIONS, _MAX_TESTS = 50, 20, 4


def as_table(digest: Digest) -> str:
    return "".join(f"{line.rstrip()}\n" for line in _lines(digest))


def _lines(digest: Digest) -> Iterator[str]:
    yield digest.headline
    yield from digest.coverage
    sections = digest.sections
    if len(sections) > 1:
        yield f"\n{'#':>3}  {'tests':>6}  {'confidence':10}  group"
        for number, section in enumerate(sections[:_MAX_ROWS], 1):
            yield f"{number:>3}  {len(section.tests):>6,}  {section.confidence:10}  {section.name}"
        if len(sections) > _MAX_ROWS:
            yield f"{'':25}and {count(len(sections) - _MAX_ROWS, 'more group')}"
    for number, section in enumerate(sections[:_MAX_SECTIONS], 1):
        yield from _told(number, section)
    if digest.fixed:
        yield "\nFixed, or not in these logs:"
        yield from (f"   {test}" for test in _first(digest.fixed, _MAX_ROWS))
    is_abridged = len(sections) > _MAX_SECTIONS or len(digest.fixed) > _MAX_ROWS
    if is_abridged or any(len(section.tests) > _MAX_TESTS for section in sections):
        yield "\n--markdown FILE tells more, and --json has every test."


def _told(number: int, section: Section) -> Iterator[str]:
    confidence = f" ({section.confidence})" if section.confidence else ""
    yield f"\n{number}. {section.name}{confidence}"
    yield f"   {section.summary}"
    for label, text in section.rows:
        yield f"   {label + ':':11}{text}"
    for position, test in enumerate(_first(section.tests, _MAX_TESTS)):
        yield f"   {'' if position else 'tests:':11}{test}"


def _first(tests: list[str], limit: int) -> list[str]:
    more = [f"and {len(tests) - limit:,} more"] if len(tests) > limit else []
    return tests[:limit] + more
