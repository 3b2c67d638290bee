"""Keep each failure once: within a run by its listings, and then across runs and logs."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from .._output.results.entry import TestId, op_of
from .._output.results.grouping import family_of
from .message import Message, MessageKind
from .records import MAX_COMPARED, FailureRecord, NameSource, agree, reason

_REASON_LENGTH = 40  # characters of a headline; a title or a summary line keeps that many


def match_up(printed: list[FailureRecord]) -> list[FailureRecord]:
    listed = _once_each([each for each in printed if each.is_listed])
    reports = [each for each in printed if not each.is_listed]
    for report in reports:
        names = report.context.names
        if report.test and report.test.name.endswith(".py") and NameSource.COMMAND in names:
            report.test = None  # xdist heads a crash with the file alone
        report.test = report.test or names.get(NameSource.COMMAND) or names.get(NameSource.METHOD)
    unreported = _match_by_name(reports, listed)
    nameless = [each for each in reports if not each.test and not each.merged_into]
    _match_by_order(nameless, unreported)
    _join_pieces([each for each in printed if each.message and not each.merged_into])
    _assign_listed_cases(printed)
    return [each for each in printed if not each.merged_into]


def _once_each(listed: list[FailureRecord]) -> list[FailureRecord]:
    first: dict[TestId | None, FailureRecord] = {}
    for each in listed:
        earlier = first.setdefault(each.test, each)
        if earlier is not each and agree(earlier.message, each.message):
            earlier.merge(each)
    return [each for each in listed if not each.merged_into]


def _match_by_name(
    reports: list[FailureRecord], listed: list[FailureRecord]
) -> list[FailureRecord]:
    """A header lacks its file, so of tests with one name the first goes with the first."""
    free: defaultdict[str, deque[FailureRecord]] = defaultdict(deque)
    taken: defaultdict[str, deque[FailureRecord]] = defaultdict(deque)
    for each in listed:
        free[each.test.name if each.test else ""].append(each)
    for report in reports:
        test = report.test or report.context.likeliest_test
        if test is None:
            continue
        if listing := _first_of(test, free[test.name]):
            if report.test or report.agrees_with(listing):
                report.merge(listing)
                free[test.name].remove(listing)
                taken[test.name].appendleft(listing)
        elif report.test and (listing := _first_of(test, taken[test.name])):
            report.test = listing.test  # a subtest, or a teardown that failed too
        if report.test and (command := report.context.names.get(NameSource.COMMAND)):
            report.test = report.test.fuller(command) if command.matches(test) else report.test
    return [each for each in listed if not each.merged_into]


def _first_of(test: TestId, namesakes: Iterable[FailureRecord]) -> FailureRecord | None:
    near = islice(namesakes, MAX_COMPARED)
    return next((each for each in near if each.test and each.test.matches(test)), None)


def _match_by_order(nameless: list[FailureRecord], unreported: list[FailureRecord]) -> None:
    """As under --tb=line, or in a paste of one message and its test's name."""
    waiting = [each for each in unreported if each.case != ""]
    for candidates in (nameless, [each for each in nameless if not each.is_fragment]):
        pairs = list(zip(candidates, waiting, strict=False))
        if len(candidates) == len(waiting) and all(_fit(*pair) for pair in pairs):
            for report, listing in pairs:
                report.merge(listing)
            return


def _fit(report: FailureRecord, listing: FailureRecord) -> bool:
    if report.message and report.message.kind is MessageKind.CRASH:
        return listing.message is None and listing.case is not None
    # A plain Exception is what a test's helper wraps a failed comparison in.
    is_wrapped = listing.message and listing.message.headline.startswith("Exception: ")
    return report.agrees_with(listing) or bool(
        is_wrapped and report.has_numbers and not listing.has_numbers
    )


def _join_pieces(told: list[FailureRecord]) -> None:
    """A paste of one failure may start inside one printing of it and stop inside the next."""
    if len(told) == 2:
        piece, whole = told
        is_piece = piece.is_fragment and not piece.test and piece.message and piece.message.figures
        if is_piece and agree(piece.message, whole.message):
            whole.complete_with(piece)


def _assign_listed_cases(printed: list[FailureRecord]) -> None:
    """A case goes with a report on its own op or family; or else with the one above it."""
    if all(each.case is None for each in printed):
        return
    reports = [each for each in printed if each.message]
    by_subject: dict[str | None, FailureRecord] = {}
    for report in reversed(reports):
        op = op_of(report.final.test)
        by_subject |= {op: report, op and family_of(op): report}
    by_subject.pop(None, None)
    above = None
    for each in printed:
        if each.message:
            above = each
        elif each.case is not None and reports and not each.final.message:
            op = op_of(each.test)
            alike = by_subject.get(op) or by_subject.get(op and family_of(op))
            # People write a quoted list under its error, and "Cases:" above it.
            each.final.listed_with = (above or alike) if each.case == "" else alike or reports[0]


def distinct(records: list[FailureRecord]) -> list[FailureRecord]:
    by_name: defaultdict[str, list[FailureRecord]] = defaultdict(list)
    for each in records:
        if each.test:
            _merge_or_keep(each, by_name[each.test.name])
    by_key: defaultdict[Hashable, list[FailureRecord]] = defaultdict(list)
    named = [each for each in records if each.test and not each.merged_into]
    nameless = [each for each in records if not each.test]
    # The fullest come first, so that a mention or a cut copy finds what it repeats.
    for each in named + sorted(nameless, key=_fullness, reverse=True):
        keys = list(_keys(each.message)) if each.message else []
        if not each.test and (original := _original(each, keys, by_key)):
            original.merge(each)
        else:
            for key in keys:
                by_key[key].append(each)
    return [each for each in records if not each.merged_into]


def _merge_or_keep(record: FailureRecord, namesakes: list[FailureRecord]) -> None:
    for other in islice(reversed(namesakes), MAX_COMPARED):
        is_one_test = other.test and record.test and other.test.matches(record.test)
        if is_one_test and other.agrees_with(record):
            other.merge(record)
            return
    namesakes.append(record)


def _fullness(record: FailureRecord) -> tuple[int, int]:
    message = record.message
    return (message.richness, len(message.headline)) if message else (0, 0)


def _keys(message: Message) -> Iterator[Hashable]:
    """What a repeat of this message may still show, with the most telling first."""
    for name in ("max_abs", "max_rel", "mismatched"):
        if name in message.figures:
            yield name, str(message.figures[name])
    if message.expected:
        yield str(message.expected.elements[0])
    yield reason(message)[:_REASON_LENGTH]
    if message.is_numerical:
        yield message.kind


def _original(
    record: FailureRecord, keys: list[Hashable], by_key: dict[Hashable, list[FailureRecord]]
) -> FailureRecord | None:
    message = record.message
    if message is None:
        return None
    guess = record.context.likeliest_test
    has_numbers = bool(message.figures or message.expected)
    for key in keys[:1] if has_numbers else keys:
        for other in islice(by_key.get(key, ()), MAX_COMPARED):
            other_guess = None if other.test else other.context.likeliest_test
            is_other_test = has_numbers and guess and other_guess and guess.name != other_guess.name
            if not is_other_test and agree(other.message, message):
                return other
    return None
