"""Across runs and logs, keep each failure once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice

from .message import Message
from .sightings import MAX_COMPARED, Sighting, agree, reason

_REASON_LENGTH = 40  # characters of a headline; a title or a summary line keeps that many


def distinct(sightings: list[Sighting]) -> list[Sighting]:
    by_name: defaultdict[str, list[Sighting]] = defaultdict(list)
    for each in sightings:
        if each.test:
            _merge_or_keep(each, by_name[each.test.name])
    by_mark: defaultdict[Hashable, list[Sighting]] = defaultdict(list)
    named = [each for each in sightings if each.test and not each.merged_into]
    nameless = [each for each in sightings if not each.test]
    # The fullest come first, so that a mention or a cut copy finds what it repeats.
    for each in named + sorted(nameless, key=_fullness, reverse=True):
        marks = list(_marks(each.message)) if each.message else []
        if not each.test and (original := _original(each, marks, by_mark)):
            original.absorb(each)
        else:
            for mark in marks:
                by_mark[mark].append(each)
    return [each for each in sightings if not each.merged_into]


def _merge_or_keep(sighting: Sighting, namesakes: list[Sighting]) -> None:
    for other in islice(reversed(namesakes), MAX_COMPARED):
        is_one_test = other.test and sighting.test and other.test.matches(sighting.test)
        if is_one_test and other.agrees_with(sighting):
            other.absorb(sighting)
            return
    namesakes.append(sighting)


def _fullness(sighting: Sighting) -> tuple[int, int]:
    message = sighting.message
    return (message.richness, len(message.headline)) if message else (0, 0)


def _marks(message: Message) -> Iterator[Hashable]:
    """What a repeat of this message may still show, with the most telling first."""
    for name in ("max_abs", "max_rel", "mismatched"):
        if name in message.figures:
            yield name, str(message.figures[name])
    if message.expected:
        yield str(message.expected.elements[0])
    yield reason(message)[:_REASON_LENGTH]
    if message.is_numerical:
        yield message.form


def _original(
    sighting: Sighting, marks: list[Hashable], by_mark: dict[Hashable, list[Sighting]]
) -> Sighting | None:
    message = sighting.message
    if message is None:
        return None
    guess = sighting.context.likeliest_test
    has_numbers = bool(message.figures or message.expected)
    for mark in marks[:1] if has_numbers else marks:
        for other in islice(by_mark.get(mark, ()), MAX_COMPARED):
            other_guess = None if other.test else other.context.likeliest_test
            is_other_test = has_numbers and guess and other_guess and guess.name != other_guess.name
            if not is_other_test and agree(other.message, message):
                return other
    return None
