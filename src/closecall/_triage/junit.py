"""JUnit XML, read as a stream."""

import re
from collections.abc import Iterable
from xml.parsers import expat

from .._core.errors import InputError
from .._output.results.entry import TestId
from .prefilter import MAX_LINE
from .records import FailureRecord, PrintedVerdict
from .runs import RunTracker
from .scanner import LogScanner

_START = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?(?:<!DOCTYPE|<testsuites?\b)", re.S)
_MAX_TEXT = 1 << 20  # characters of one failure, from its end, where the message is
_ESCAPE = "\x1b"  # not allowed in XML, though some runners leave their colours in


def is_junit(head: str) -> bool:
    return bool(_START.match(head)) and not re.search(r"<!DOCTYPE html", head, re.IGNORECASE)


def read_junit(log: str, pieces: Iterable[str], runs: RunTracker) -> None:
    cases = _TestCaseHandler(log, runs)
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = cases.start, cases.end
    parser.CharacterDataHandler = cases.add_text
    parser.EntityDeclHandler = _refuse_entity
    unparsed, is_first = 0, True
    try:
        for piece in pieces:
            before = parser.CurrentByteIndex
            parser.Parse((piece.lstrip() if is_first else piece).replace(_ESCAPE, "␛"), False)
            unparsed = unparsed + len(piece) if parser.CurrentByteIndex == before else 0
            is_first = False
            if unparsed > MAX_LINE:
                raise InputError(f"has an XML tag of more than {MAX_LINE >> 20} million characters")
        parser.Parse("", True)
    except expat.ExpatError as error:
        raise InputError(f"is damaged XML ({error})") from error
    finally:
        cases.end("testcase")
    if cases.counted and not cases.found:
        runs.finish(cases.counted)


def _refuse_entity(name: str, *_: object) -> None:
    raise InputError(f"declares the XML entity {name!r:.40}; a test report needs none")


class _TestCaseHandler:
    def __init__(self, log: str, runs: RunTracker) -> None:
        self.counted = self.found = 0
        self._log, self._runs = log, runs
        self._test: TestId | None = None
        self._failures: list[list[str]] = []  # each one's message attribute, then its text
        self._is_in_failure = False
        self._properties: dict[str, str] = {}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "testsuite":
            counts = (attributes.get(each, "") for each in ("failures", "errors"))
            self.counted += sum(int(each) for each in counts if re.fullmatch(r"\d{1,9}", each))
        elif tag == "testcase":
            self._test, self._failures, self._properties = _test_id(attributes), [], {}
        elif tag in ("failure", "error") and self._test:
            message, kind = attributes.get("message", ""), attributes.get("type", "")
            is_named = not kind.endswith(("Error", "Exception")) or message.startswith(kind)
            self._failures.append([message if is_named else f"{kind}: {message}", ""])
            self._is_in_failure = True
        elif tag == "property" and attributes.get("name", "").startswith("closecall_"):
            self._properties[attributes["name"]] = attributes.get("value", "")

    def add_text(self, text: str) -> None:
        if self._is_in_failure:
            self._failures[-1][1] = (self._failures[-1][1] + text)[-_MAX_TEXT:]

    def end(self, tag: str) -> None:
        self._is_in_failure &= tag not in ("failure", "error", "testcase")
        if tag == "testcase" and self._test:
            for message, text in self._failures:
                self._add(self._test, message[:_MAX_TEXT], text)
            self._test, self._failures = None, []

    def _add(self, test: TestId, message: str, text: str) -> None:
        record = self._read(test, text)
        if not record.has_numbers and message:
            record.merge(self._read(test, f"E   {message}"))
        if kind := self._properties.get("closecall_kind"):
            cause = self._properties.get("closecall_cause")
            cause = None if cause in ("", "None") else cause
            summary = self._properties.get("closecall_summary", "")
            record.context.verdict = PrintedVerdict(kind, cause, summary=summary)
        record.line, record.in_whole_run = None, True
        self._runs.records.append(record)
        self.found += 1

    def _read(self, test: TestId, text: str) -> FailureRecord:
        alone = RunTracker(self._log)
        scanner = LogScanner(self._log, alone)
        scanner.start_test(test)
        for number, line in enumerate(text.split("\n"), 1):
            scanner.read(number, line)
        scanner.end()
        alone.close()
        return next(each.final for each in alone.records if each.test)


def _test_id(attributes: dict[str, str]) -> TestId:
    name, place = attributes.get("name") or "unnamed", attributes.get("classname", "")
    if not place:
        is_module = attributes.get("classname") == "" and re.fullmatch(r"(?:[\w-]+\.)*\w+", name)
        # pytest reports an error in collecting a module so.
        return TestId(f"{name.replace('.', '/')}.py" if is_module else name)
    return TestId.within(place, name)
