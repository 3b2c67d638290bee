"""Plain assertions on numbers: `allclose`, `approx`, unittest's own."""

import re

from ..message import NUMBER, Message, MessageKind, Parser, array_at, scalar

_WRAPPED = rf"(?:(?:np\.float\d+|tensor|[aA]rray)\()?({NUMBER})(?:,[^()]{{0,80}})?\)?"
_FLOAT = r"(?=[^ ]*\d\.\d|[^ ]*\de-)"
_NEAR = (
    # pytest.approx. Its ± seldom passes through a Windows console unchanged.
    rf"assert {_WRAPPED} == ({NUMBER}) [^ -~]{{1,2}} ({NUMBER})",
    rf"{_WRAPPED} != {_WRAPPED} (?:within ({NUMBER}) delta|\+/- ({NUMBER}))",
    rf"{_WRAPPED} != {_WRAPPED} within \d+ places",
    rf"^(?:AssertionError: |assert )+{_FLOAT}{_WRAPPED} [=!]= {_WRAPPED}(?: |$)",
)
_ALLCLOSE = (
    r"where (?:False|tensor\(False\)) = (?:<[^>]{0,120}?)?"
    r"\b(?:allclose|equal|array_equal)\b[^(]{0,80}\("
)
_SECOND = r"\), (?=tensor\(|array\()"
_ATTRIBUTES = (
    (
        "shape",
        r"(?:assert |Error: )(torch\.Size\(\[[\d, ]*\]\)) [=!]= (torch\.Size\(\[[\d, ]*\]\))",
    ),
    # TensorFlow calls its first argument expected.
    ("shape", r"Shape mismatch: expected (\([\d, ]*\)), got (\([\d, ]*\))"),
    ("dtype", r"(?:assert |Error: )dtype\('?(\w+)'?\) [=!]= dtype\('?(\w+)'?\)"),
)


def _attributes(text: str) -> Message | None:
    for attribute, pattern in _ATTRIBUTES:
        if found := re.search(pattern, text):
            detail: dict[str, str | float] = {"actual": found[1], "expected": found[2]}
            return Message(MessageKind.ATTRIBUTE, detail={"attribute": attribute, **detail})
    return None


def _near(text: str) -> Message | None:
    if "= " not in text and text.isascii():
        return None
    found = next(filter(None, (re.search(pattern, text) for pattern in _NEAR)), None)
    if not found:
        return None
    message = Message(MessageKind.VALUES, actual=scalar(found[1]), expected=scalar(found[2]))
    message.note(atol=next(filter(None, found.groups()[2:]), None))
    if difference := re.search(rf"\(({NUMBER}) difference\)", text):
        message.note(max_abs=difference[1])
    return message


def _allclose(text: str) -> Message | None:
    found = re.search(_ALLCLOSE, text)
    if not found:
        return None
    message = Message(MessageKind.VALUES, actual=array_at(text, found.end()))
    call = text[found.end() :].partition(" + ")[0]
    if second := re.search(_SECOND, call):
        message.expected = array_at(call, second.end())
    for name in ("atol", "rtol"):
        if given := re.search(rf"{name}=({NUMBER})", call):
            message.note(**{name: given[1]})
    if dtype := re.search(r"dtype=(?:torch\.)?(\w+)", call):
        message.dtype = dtype[1]
    # pytest cuts the middle out of long operands, in mid-number, so only their start is sure.
    if "..." in call:
        message.detail["shown"] = "start"
    return message


# These have no parts: they are told by their AssertionError, or by pytest's "E   assert".
ATTRIBUTES = Parser(_attributes)
NEAR = Parser(_near)
ALLCLOSE = Parser(_allclose)
