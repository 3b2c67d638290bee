"""Within one run, pair each failure's report with the lines that list it."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from .._output.results.entry import TestId
from .._output.results.grouping import family_of
from .context import Clue
from .message import Form
from .sightings import MAX_COMPARED, Sighting, agree
from .traits import op_of


def match_up(printed: list[Sighting]) -> list[Sighting]:
    listed = _once_each([each for each in printed if each.is_listed])
    reports = [each for each in printed if not each.is_listed]
    for report in reports:
        names = report.context.names
        if report.test and report.test.name.endswith(".py") and Clue.COMMAND in names:
            report.test = None  # xdist heads a crash with the file alone
        report.test = report.test or names.get(Clue.COMMAND) or names.get(Clue.METHOD)
    unreported = _match_by_name(reports, listed)
    nameless = [each for each in reports if not each.test and not each.merged_into]
    _match_by_order(nameless, unreported)
    _join_pieces([each for each in printed if each.message and not each.merged_into])
    _find_leaders(printed)
    return [each for each in printed if not each.merged_into]


def _once_each(listed: list[Sighting]) -> list[Sighting]:
    first: dict[TestId | None, Sighting] = {}
    for each in listed:
        earlier = first.setdefault(each.test, each)
        if earlier is not each and agree(earlier.message, each.message):
            earlier.absorb(each)
    return [each for each in listed if not each.merged_into]


def _match_by_name(reports: list[Sighting], listed: list[Sighting]) -> list[Sighting]:
    """A header lacks its file, so of tests with one name the first goes with the first."""
    free: defaultdict[str, deque[Sighting]] = defaultdict(deque)
    taken: defaultdict[str, deque[Sighting]] = defaultdict(deque)
    for each in listed:
        free[each.test.name if each.test else ""].append(each)
    for report in reports:
        test = report.test or report.context.likeliest_test
        if test is None:
            continue
        if twin := _first_of(test, free[test.name]):
            if report.test or report.agrees_with(twin):
                report.absorb(twin)
                free[test.name].remove(twin)
                taken[test.name].appendleft(twin)
        elif report.test and (twin := _first_of(test, taken[test.name])):
            report.test = twin.test  # a subtest, or a teardown that failed too
        if report.test and (command := report.context.names.get(Clue.COMMAND)):
            report.test = report.test.fuller(command) if command.matches(test) else report.test
    return [each for each in listed if not each.merged_into]


def _first_of(test: TestId, namesakes: Iterable[Sighting]) -> Sighting | None:
    near = islice(namesakes, MAX_COMPARED)
    return next((each for each in near if each.test and each.test.matches(test)), None)


def _match_by_order(nameless: list[Sighting], unreported: list[Sighting]) -> None:
    """As under --tb=line, or in a paste of one message and its test's name."""
    waiting = [each for each in unreported if each.case != ""]
    for candidates in (nameless, [each for each in nameless if not each.is_stray]):
        pairs = list(zip(candidates, waiting, strict=False))
        if len(candidates) == len(waiting) and all(_fit(*pair) for pair in pairs):
            for report, listing in pairs:
                report.absorb(listing)
            return


def _fit(report: Sighting, listing: Sighting) -> bool:
    if report.message and report.message.form is Form.CRASH:
        return listing.message is None and listing.case is not None
    # A plain Exception is what a test's helper wraps a failed comparison in.
    is_wrapped = listing.message and listing.message.headline.startswith("Exception: ")
    return report.agrees_with(listing) or bool(
        is_wrapped and report.has_numbers and not listing.has_numbers
    )


def _join_pieces(told: list[Sighting]) -> None:
    """A paste of one failure may start inside one printing of it and stop inside the next."""
    if len(told) == 2:
        piece, whole = told
        is_piece = piece.is_stray and not piece.test and piece.message and piece.message.figures
        if is_piece and agree(piece.message, whole.message):
            whole.complete_with(piece)


def _find_leaders(printed: list[Sighting]) -> None:
    """A case goes with a report on its own op or family; or else with the one above it."""
    if all(each.case is None for each in printed):
        return
    reports = [each for each in printed if each.message]
    by_subject: dict[str | None, Sighting] = {}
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
            each.final.leader = (above or alike) if each.case == "" else alike or reports[0]
