"""The lines with which pytest, unittest, googletest, cargo and ctest frame their failures."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from .._output.results.entry import TestId


class MarkerKind(Enum):
    START = auto()  # of a run
    SECTION = auto()
    HEADER = auto()  # of one test's failure
    CAPTURED = auto()  # output of the test, or any other part of a failure after its message
    FAILED = auto()  # names a failed test, perhaps with its message
    NOT_FAILED = auto()
    RUNNING = auto()
    CASE = auto()  # names a test in a list that a person wrote
    TALLY = auto()
    CHAIN = auto()  # between an exception and the next that it led to
    TRACEBACK = auto()
    RULE = auto()
    FENCE = auto()  # of Markdown
    OUTPUT = auto()  # heads all that one failed test printed
    PROGRAM = auto()  # ctest starts one, or says how it ended
    SUITE_START = auto()  # of a run that counts no failures as it ends, or that holds other runs
    SUITE_END = auto()


@dataclass(frozen=True)
class Marker:
    kind: MarkerKind
    test: TestId | None = None
    text: str = ""  # a section's title, the start of a message, or a case's line
    count: int = 0  # of failures, in a tally or at the end of a suite or a program


_PARAMETERS = r"(?:\[.{0,2000}?\](?=[\s,]|$))?"
NODE = rf"(?:[A-Za-z]:)?[\w./\\@+-]{{0,300}}(?:::[\w\ufffd.()-]{{1,300}}){{1,6}}{_PARAMETERS}"
_FILE = r"[\w./\\-]{1,300}\.py"
_FAILED = re.compile(
    rf"(?:^|\s)(?:FAILED|ERROR|SUBFAIL(?:ED)?(?:[\[(].{{0,200}}?[\])])?)(?: CONSISTENTLY:)?"
    rf" +(?:\[[\d.]+s\] )?({NODE}|{_FILE})(?:@\w+)?(?: +- (.*)|\s*$|(?= [\[(]))"
)
_VERBOSE = re.compile(
    rf"({NODE})(?: <- \S+)?(?:,| .{{0,500}}?)? ?(?:FAILED|ERROR)(?:,(.*)|$| +[\[(])"
)
_NOT_FAILED = re.compile(
    r"(?:^|\] )(?:PASSED|XFAIL|XPASS|SKIPPED|RERUN)\b|::.* (?:PASSED|XFAIL|XPASS|SKIPPED|RERUN)\b"
    r"| \.\.\. (?:ok|skipped|expected failure)|^\[ +(?:OK|SKIPPED) +\]"
)
_HEADER = re.compile(r"_+ (?:ERROR (?:at \w+ of|collecting) )?([^\s_].{0,2000}?|_\w.*?) _+$")
_SUBTEST = re.compile(r"(?<=[\w\]]) [\[(].*[\])]$")
_SECTION = re.compile(r"={3,} (.{1,300}?)(?: =+)?$")
_UNITTEST = r"(\w{1,300}) \(([\w.]{1,500})\)"
_UNITTEST_HEADER = re.compile(rf"(?:FAIL|ERROR)(?: \[[\d.]+s\])?: (?:{_UNITTEST}|(test\w*)$)(.*)")
_UNITTEST_STATUS = re.compile(rf"{_UNITTEST}.{{0,300}} \.\.\. (?:FAIL|ERROR)\b")
_UNITTEST_TALLY = re.compile(r"FAILED \((?=failures=|errors=)|OK(?: \(.*\))?$")
_PYTEST_TALLY = re.compile(r"(?:(?:\d+ [a-z ]{4,20}|no tests ran),? ?){1,12} in [\d.]+ ?s")
_GOOGLETEST = re.compile(r"\[ +(RUN|FAILED) +\] ([\w/]{1,300})\.([\w/.]{1,300})")
_CASE = re.compile(r"[\w-]{1,40},([\w./-]{0,500}),(test[^\s,\[]{0,500}(?:\[.*\])?)$")
_QUOTED_CASE = re.compile(r"(?:[•*-] )?\"(test_\w{1,300})\"(?:,(?!\s*\S+\s*[,)])| :|$)")
_FENCE = re.compile(r"(?:`{3,}|~{3}) ?[\w+-]{0,20}")
_NOSE_HEADER = re.compile(r"(?:FAIL|ERROR): ([\w.]{1,500}\.test\w*)(?:\(|$)")
_CARGO_FAILED = re.compile(r"test ([\w:]{1,500})(?: - should panic)? \.\.\. FAILED")
_CARGO_OUTPUT = re.compile(r"---- ([\w:]{1,500}) stdout ----")
_CARGO_TALLY = re.compile(r"test result: \w+\. \d+ passed; (\d{1,9}) failed")
_CTEST = re.compile(
    r"(?:\d+/\d+ Test +#|(Start) +)\d+: (\S{1,300}?)(?:$| \.* ?(\*\*\*(?!Skip)|\s))"
)
_CTEST_TALLY = re.compile(r"\d+% tests passed(?:, (\d{1,9}) tests failed)?")
_CHAINS = ("The above exception was the direct cause", "During handling of the above exception")


def marker_in(line: str) -> Marker | None:
    line = line.lstrip()
    if line.startswith("`") and not _FENCE.fullmatch(line):  # code that starts on the same line
        line = line.strip("` ")
    if not line:
        return None
    first = line[0]
    if first in "_=-`~+" and (found := _ruled(line)):
        return found
    if line.startswith(_CHAINS):
        return Marker(MarkerKind.CHAIN)
    if line.startswith("Traceback (most"):
        return Marker(MarkerKind.TRACEBACK)
    if found := _of_suite(line):
        return found
    if ("FAIL" in line or "ERROR" in line or first == "[") and (found := _failed(line)):
        return found
    if ("::" in line or "..." in line or first in "[PXS") and _NOT_FAILED.search(line[:3000]):
        return Marker(MarkerKind.NOT_FAILED)
    return _tally(line) or (_case(line) if "test" in line else None)


def _of_suite(line: str) -> Marker | None:
    if line.startswith(("[==========] Running", "Test project ")):
        return Marker(MarkerKind.SUITE_START)
    if line.startswith("[==========]"):
        return Marker(MarkerKind.SUITE_END, count=1)  # its failures are listed after this
    if line.startswith("running ") and re.fullmatch(r"running \d+ tests?", line):
        return Marker(MarkerKind.START)
    if line.startswith("test ") and (found := _CARGO_TALLY.match(line)):
        return Marker(MarkerKind.TALLY, count=int(found[1]))
    if line[0].isdigit() or line.startswith("Start"):
        if found := _CTEST_TALLY.match(line):
            return Marker(MarkerKind.SUITE_END, count=int(found[1] or 0))
        if found := _CTEST.match(line):
            text = "" if found[1] else line
            return Marker(MarkerKind.PROGRAM, TestId(found[2]), text, int(found[3] == "***"))
    return None


def _ruled(line: str) -> Marker | None:
    if _FENCE.fullmatch(line):
        return Marker(MarkerKind.FENCE)
    if len(line) > 3 and not line.strip("_=- "):
        return Marker(MarkerKind.RULE, text=line)
    if found := _HEADER.match(line):
        name = _SUBTEST.sub("", found[1]) if not found[1].endswith("]") else found[1]
        name = re.sub(r"^(\w[\w.]*) \[.*", r"\1", name)
        is_test = "test" in name.lower() or (" " not in name and line.startswith("___"))
        return Marker(MarkerKind.HEADER, TestId.parse(name)) if is_test else Marker(MarkerKind.RULE)
    if found := _CARGO_OUTPUT.match(line):
        return Marker(MarkerKind.OUTPUT, TestId.parse(found[1]))
    if found := _SECTION.match(line):
        title = found[1].strip("= ")
        kind = MarkerKind.START if title == "test session starts" else MarkerKind.SECTION
        return _tally(title) or Marker(kind, text=title)
    if re.match(r"-{3,} (?:Captured|closecall|>> begin captured)", line):
        return Marker(MarkerKind.CAPTURED)
    return None


def _failed(line: str) -> Marker | None:
    if found := _UNITTEST_HEADER.match(line):
        test = _unittest(found[1], found[2]) if found[1] else TestId(found[3])
        return Marker(MarkerKind.HEADER, test)
    if found := _NOSE_HEADER.match(line):
        return Marker(MarkerKind.HEADER, TestId.parse(found[1]))
    if found := _GOOGLETEST.match(line):
        kind = MarkerKind.RUNNING if found[1] == "RUN" else MarkerKind.FAILED
        return Marker(kind, TestId(found[3], (found[2],)))
    if found := _CARGO_FAILED.match(line):
        return Marker(MarkerKind.FAILED, TestId.parse(found[1]))
    if found := _UNITTEST_STATUS.match(line):
        return Marker(MarkerKind.FAILED, _unittest(found[1], found[2]))
    if ".py" in line and (found := _FAILED.search(line) or _VERBOSE.match(line)):
        return Marker(MarkerKind.FAILED, TestId.parse(found[1]), found[2] or "")
    return None


def _unittest(name: str, place: str) -> TestId:
    return TestId.within(place.removesuffix(f".{name}"), name)  # Python 3.11 repeats the name


def _tally(line: str) -> Marker | None:
    if (line[0].isdigit() or line.startswith("no tests")) and _PYTEST_TALLY.match(line):
        counts = re.findall(r"(\d{1,9}) (?:failed|errors?\b)", line)
    elif _UNITTEST_TALLY.match(line):
        counts = re.findall(r"(?:\(|, )(?:failures|errors)=(\d{1,9})", line)
    else:
        return None
    return Marker(MarkerKind.TALLY, count=sum(map(int, counts)))


def _case(line: str) -> Marker | None:
    if found := _CASE.match(line):
        return Marker(MarkerKind.CASE, TestId.within(found[1], found[2]), line)
    if found := _QUOTED_CASE.match(line):
        return Marker(MarkerKind.CASE, TestId(found[1]))
    return None
