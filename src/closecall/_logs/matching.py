"""Within one run, pair each failure's report with the lines that list it."""

from collections import defaultdict, deque

from .._report.families import family_of
from .._report.identity import Identity
from .context import Clue
from .message import Form
from .sightings import Sighting, agree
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
    first: dict[Identity | None, Sighting] = {}
    for each in listed:
        earlier = first.setdefault(each.test, each)
        if earlier is not each and agree(earlier.message, each.message):
            earlier.absorb(each)
    return [each for each in listed if not each.merged_into]


def _match_by_name(reports: list[Sighting], listed: list[Sighting]) -> list[Sighting]:
    """A header lacks its file, so of tests with one name the first goes with the first."""
    by_name: defaultdict[str, deque[Sighting]] = defaultdict(deque)
    for each in listed:
        by_name[each.test.name if each.test else ""].append(each)
    for report in reports:
        test = report.test or report.context.likeliest_test
        if test is None:
            continue
        twins = [
            each for each in by_name.get(test.name, ()) if each.test and each.test.matches(test)
        ]
        free = (each for each in twins if not each.merged_into)
        if twin := next(free, None):
            if report.test or report.agrees_with(twin):
                report.absorb(twin)
        elif twins and report.test:  # a subtest, or a teardown that failed too
            report.test = twins[-1].test
        if report.test and (command := report.context.names.get(Clue.COMMAND)):
            report.test = report.test.fuller(command) if command.matches(test) else report.test
    return [each for each in listed if not each.merged_into]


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
    return report.agrees_with(listing)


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
