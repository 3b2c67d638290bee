"""JUnit XML: a whole file, read as a stream, or test cases in the midst of other text."""

import re
from collections.abc import Callable, Iterator
from xml.parsers import expat

from .._core.errors import InputError
from .._output.results.entry import TestId
from .harness import Passage
from .lines import lines_in
from .prefilter import MAX_LINE
from .records import FailureRecord, PrintedVerdict
from .runs import RunTracker
from .scanner import LogScanner
from .signs import Sign
from .wrappers import Unwrapped, unwrapped

_START = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?(?:<!DOCTYPE|<testsuites?\b)", re.S)
_MAX_TEXT = 1 << 20  # characters of one failure, from its end, where the message is
_MAX_CASE_LINES = 50_000
_EMPTY_CASE = r"""<testcase(?: +[\w:-]+=(?:"[^"]*"|'[^']*'))* */>"""
_ESCAPE = "\x1b"  # not allowed in XML, though some runners leave their colours in


def is_junit(head: str) -> bool:
    return bool(_START.match(head)) and not re.search(r"<!DOCTYPE html", head, re.IGNORECASE)


def read_junit(log: str, pieces: Iterator[str], runs: RunTracker) -> str:
    """Takes pieces until the document ends, and returns any text that follows it in the last."""
    cases = _TestCaseHandler(log, runs)
    parser = cases.parser()
    unparsed, parsed, data, rest = 0, 0, b"", ""
    try:
        for piece in pieces:
            before, parsed = parser.CurrentByteIndex, parsed + len(data)
            data = _as_xml(piece if parsed else piece.lstrip())
            parser.Parse(data, False)
            unparsed = unparsed + len(piece) if parser.CurrentByteIndex == before else 0
            if unparsed > MAX_LINE:
                raise InputError(f"has an XML tag of more than {MAX_LINE >> 20} million characters")
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        if not cases.has_ended:
            raise InputError(f"is damaged XML ({error})") from error
        rest = data[max(parser.ErrorByteIndex - parsed, 0) :].decode(errors="replace")
    finally:
        cases.end("testcase")
    if cases.counted and not cases.found:
        runs.finish(cases.counted)
    return rest


def _as_xml(text: str) -> bytes:
    return text.replace(_ESCAPE, "␛").encode(errors="replace")


class EmbeddedJunit:
    """Each test case is parsed alone, so that a cut or a stray tag costs no other."""

    def __init__(self, log: str, runs: RunTracker, scan: Callable[[int, Unwrapped], None]) -> None:
        self._cases, self._scan = _TestCaseHandler(log, runs), scan
        self._held: list[tuple[int, Unwrapped]] = []  # of a test case that has not ended

    @property
    def is_open(self) -> bool:
        return bool(self._held)

    def read(self, number: int, line: Unwrapped) -> None:
        for text in re.split(r"(?=<testcase )|(?<=</testcase>)", line.text):
            if text.startswith("<testcase "):
                self.end()
                if passed := re.match(_EMPTY_CASE, text):
                    self._scan(number, line._replace(text=text[passed.end() :]))
                    continue
            elif not self._held:
                self._scan(number, line._replace(text=text))
                continue
            self._held.append((number, line._replace(text=text)))
            if text.endswith("</testcase>") and self._parse():
                self._held.clear()
            elif text.endswith("</testcase>") or len(self._held) > _MAX_CASE_LINES:
                self.end()

    def _parse(self) -> bool:
        try:
            self._cases.parser().Parse(
                _as_xml("\n".join(line.text for _, line in self._held)), True
            )
        except expat.ExpatError:
            return False
        return True

    def end(self) -> None:
        """What is not sound XML is read as text."""
        held, self._held = self._held, []
        for number, line in held:
            self._scan(number, line)


def _refuse_entity(name: str, *_: object) -> None:
    raise InputError(f"declares the XML entity {name!r:.40}; a test report needs none")


class _TestCaseHandler:
    def __init__(self, log: str, runs: RunTracker) -> None:
        self.counted = self.found = self._depth = 0
        self.has_ended = False
        self._log, self._runs = log, runs
        self._test: TestId | None = None
        self._failures: list[list[str]] = []  # each one's message attribute, then its text
        self._is_in_failure = False
        self._properties: dict[str, str] = {}

    def parser(self) -> expat.XMLParserType:
        parser = expat.ParserCreate("utf-8")  # whatever it declares, it has been decoded
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self.start, self.end
        parser.CharacterDataHandler = self.add_text
        parser.EntityDeclHandler = _refuse_entity
        return parser

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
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
        self._depth -= 1
        self.has_ended = self._depth == 0
        self._is_in_failure &= tag not in ("failure", "error", "testcase")
        if tag == "testcase" and self._test:
            failures = [(message[:_MAX_TEXT], text) for message, text in self._failures]
            records = [self._record(self._test, *each) for each in failures]
            told = "\n".join(text or message for message, text in failures)[:_MAX_TEXT]
            if told.strip() and not any(each.message for each in records):
                # No exception: googletest reports each assertion that fails.
                lines = told.strip().split("\n")
                del records[1:]
                records[0].message = Passage(0, Sign.SURE, lines[0], [], None, lines).message()
            self._runs.records += records
            self.found += len(records)
            self._test, self._failures = None, []

    def _record(self, test: TestId, message: str, text: str) -> FailureRecord:
        record = self._read(test, text)
        if not record.has_numbers and message:
            record.merge(self._read(test, f"E   {message}"))
        if kind := self._properties.get("closecall_kind"):
            cause = self._properties.get("closecall_cause")
            cause = None if cause in ("", "None") else cause
            summary = self._properties.get("closecall_summary", "")
            record.context.verdict = PrintedVerdict(kind, cause, summary=summary)
        record.line, record.in_whole_run = None, True
        return record

    def _read(self, test: TestId, text: str) -> FailureRecord:
        alone = RunTracker(self._log)
        scanner = LogScanner(self._log, alone)
        scanner.start_test(test)
        for number, line in enumerate(text.split("\n"), 1):
            scanner.read(number, lines_in(unwrapped(line).text))
        scanner.end()
        alone.finish(None)
        return next(each.final for each in alone.records if each.test)


def _test_id(attributes: dict[str, str]) -> TestId:
    name, place = attributes.get("name") or "unnamed", attributes.get("classname", "")
    if not place:
        is_module = attributes.get("classname") == "" and re.fullmatch(r"(?:[\w-]+\.)*\w+", name)
        # pytest reports an error in collecting a module so.
        return TestId(f"{name.replace('.', '/')}.py" if is_module else name)
    return TestId.within(place, name)
