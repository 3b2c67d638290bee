"""Undo what terminals, CI systems and pasting do to a line."""

import html
import re

_ESCAPES = re.compile(
    r"(?:\x1b|\ufffd|␛|\^\[|\\x1b|\\u001b|#x1B)\[[\d;?]{0,30}[A-Za-z]"
    r"|\x1b[\]_][^\x07\x1b]{0,500}(?:\x07|\x1b\\)?"  # titles, links and Buildkite's timestamps
    r"|\[\d{1,2}(?:;\d{1,3}){0,4}m(?![\w\]]*\]\s*(?:$|[-_A-Z]))"  # a colour that lost its escape
)
_COLOUR = re.compile(r"\[[\d;]{0,30}[mK]")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_DATE_TIME = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{{2}} \d\d )?{_TIME}(?:Z|[-+]\d\d:?\d\d)?"
_PREFIXES = (
    rf"(?:[^\t]{{1,200}}+\t[^\t]{{1,200}}+\t)?{_DATE_TIME}(?: \d\d[OE]\+?)?:?",  # gh, GitLab
    rf"\[{_DATE_TIME}\]",
    rf"[IWEF]\d{{4}} {_TIME} +\d+ [^\]]{{1,200}}\]",  # glog
    r"\[(?:rank|default)\d+\]:",
    r"\([\w-]{1,40} pid=\d+[^)]{0,40}\)",  # Ray, vLLM
    r"#\d+ \d+\.\d+",  # docker build
    r"\d{1,5}:(?= |$)",  # ctest
    r"##\[\w+\]",
    r" {0,8}\|(?= |$)",  # an exception group
    ">",  # a quotation, or pytest's mark on the failing line
)
_PREFIX = re.compile(rf"(?:(?:{'|'.join(_PREFIXES)}) ?){{1,8}}")
# What starts a line of its own in a runner's output, and so shows where lines were joined.
_JOINED = re.compile(
    r"(?<=\S) +(?=(?<!_ )_{3,} \S{1,500}(?: \S{1,100}){0,4} _{3,}|={3,} [a-zA-Z\d][^=]{1,150} ={3,}"
    r"|-{3,} Captured |(?:FAILED|ERROR) (?:\[[\d.]+s\] )?\S{1,300}\.py::|(?:FAIL|ERROR): test"
    r"|Traceback \(most|The above exception was|During handling of the|E {3}|E [\w.]{0,80}Error"
    r"|(?<![,=] )\d{1,9} failed[\w, ]{0,100} in [\d.]+s)"
    r"|(?<=[_=-]{3}) (?=(?:E  |\S{1,300}\.py:\d|Traceback|self = |dtype = |def test))"
)
_JOINED_LENGTH = 250  # a runner's own lines are shorter, or hold nothing of the above


def without_prefix(raw: str) -> str:
    """Without colours, and without what a CI system puts before each line."""
    line = _ESCAPES.sub("", raw) if "\x1b" in raw or _COLOUR.search(raw) else raw
    if not line.isascii():
        line = line.replace("\xa0", " ")
    prefix = _PREFIX.match(line)
    return line[prefix.end() :] if prefix else line


def cleaned(line: str) -> list[str]:
    """The lines that were printed, which are several if they were joined or quoted as a string."""
    if "&" in line and re.search("&(?:#10|#xA|lt|gt|quot);", line):
        line = html.unescape(line)
    if "\\n" in line and _is_quoted_message(line):
        line = re.sub(r"(?:\\r)?\\n", "\n", line).replace('\\"', '"')
    if len(line) > _JOINED_LENGTH:
        line = _JOINED.sub("\n", line)
    return [each.rstrip() for each in line.split("\n")]


def _is_quoted_message(line: str) -> bool:
    """As in JSON or a repr, and not a Windows path such as tests\\nn or a test's parameter."""
    return bool(re.search(r"(?:Error|Exception): .{0,300}?\\n(?:\\n|\\r|[A-Z ])|\\nMismatch", line))
