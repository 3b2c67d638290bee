"""Failures that compare no numbers: exceptions, missing kernels, crashes and timeouts."""

import re

from ..message import Message, MessageKind

# An exception's class, as Python prints it before the colon.
CLASS = r"(?:[A-Za-z_]\w{0,60}\.){0,8}(?:[A-Z_]\w{0,60})?(?:Error|Exception|Failed|Unsupported)"
CRASH = (
    r"Fatal Python error: |Windows fatal exception: |Segmentation fault|\(core dumped\)"
    r"|worker '?gw\d+'? crashed|\+ Timeout \+|Failed: Timeout|CRASHED with signal"
)
_CRASH_WORDS = ("atal ", "fault", "dumped", "crashed", "CRASHED")
# One of these is in each match of CLASS or CRASH.
HINTS = ("Error", "Exception", "Failed", "Unsupported", "Timeout", *_CRASH_WORDS)
_CRASH = re.compile(CRASH)
# Any other, such as StopIteration or errors.Flaky, where the text around it shows that it is one.
ANY_CLASS = r"(?:(?:[a-z_]\w{0,60}\.){1,8}[A-Z]\w{0,60}|[A-Z][a-z]{1,30}[A-Z]\w{1,60})"
_CLASS = re.compile(rf"({CLASS}|{ANY_CLASS})(?::|$)")
_MISSING = re.compile(
    r"NotImplemented|UNIMPLEMENTED|Unimplemented|NOT_IMPLEMENTED|\bNYI\b"
    r"|(?i:not (?:yet |currently )?(?:implemented|supported)|unsupported"
    r"|(?:doesn't|does not) support|no (?:registered |\w+ )?(?:op)?kernel"
    r"|\bonly .{1,80} (?:is|are) supported|could not run '|missing kernel|failed to legalize)"
)
# Python's own complaints, and tests of error messages, use the same words.
_MISUSE = re.compile(
    r"unsupported (?:operand|format|pickle)|not supported between|object does not"
    r"|not raised|DID NOT RAISE|does not match"
)
_VARYING = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|(?<![\w.])[-+]?\d[\w.+-]*|(?<!\S)[/\\]\S+")
_QUOTED = re.compile(r"'[^' ]*'|\"[^\" ]*\"|\b(?:aten|prims)::[\w.]+")
_MAX_HEADLINE = 200  # two lines of a terminal
_MAX_SYMPTOM = 90  # one line, beside a group's kind


def read(headline: str, text: str) -> Message:
    if crash := _CRASH.search(headline):
        symptom = "timeout" if "Timeout" in crash[0] else "crash"
        return Message(MessageKind.CRASH, shortened(headline), detail={"symptom": symptom})
    named = _CLASS.match(headline)
    name = named[1].rpartition(".")[2] if named else "AssertionError"
    if named and not headline[named.end() :].strip():  # the reason is on the next line
        headline = text
    is_missing = bool(_MISSING.search(headline)) and not _MISUSE.search(headline)
    # PyTorch wraps any failure in a plain Exception, so a cut or empty one may hide numbers.
    may_hide = name in ("Exception", "GradcheckError") and (
        headline.endswith("...") or "Exception: Caused by " in headline
    )
    if (name.startswith("Assertion") or name == "Failed" or may_hide) and not is_missing:
        return Message(MessageKind.ASSERTION, shortened(headline))
    reason = headline[named.end() :] if named else headline
    detail: dict[str, str | float] = {"symptom": _symptom(name, reason, is_missing)}
    return Message(
        MessageKind.EXCEPTION, shortened(headline), detail=detail | {"missing": is_missing}
    )


def shortened(text: str, limit: int = _MAX_HEADLINE) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _symptom(name: str, reason: str, is_missing: bool) -> str:
    """The first sentence, without what varies between the tests that one fault breaks."""
    sentence = re.split(r"\. |, see also", reason[: 2 * _MAX_HEADLINE].strip(), maxsplit=1)[0]
    sentence = _VARYING.sub("*", sentence.rstrip("."))
    if is_missing:  # a port lacks hundreds of kernels, and they are one piece of work
        sentence = _QUOTED.sub("*", sentence)
    return shortened(f"{name}: {sentence}" if sentence else name, _MAX_SYMPTOM)
