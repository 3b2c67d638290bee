"""PyTorch: `assert_close` and `assertEqual` from 1.9 on, their forerunners, and `gradcheck`."""

import re

from ..message import (
    NUMBER,
    Message,
    MessageKind,
    MessagePart,
    Parser,
    PrintedArray,
    array_at,
    index_in,
    scalar,
)

_TITLE = "(?:Tensor-likes|Tensors|Scalars) are not "
_PARTS = {
    MessagePart.TITLE: rf"{_TITLE}(?:close|equal)|The values for attribute '\w+' do not match",
    MessagePart.ABSOLUTE: "Greatest absolute difference:",
    MessagePart.RELATIVE: "Greatest relative difference:",
}
_INDEX = r"(?: at(?: index)? (\([\d, ]*\)|\d+))?"
_ALLOWED = rf"(?: \(up to ({NUMBER}) a)?"
_COUNTS = re.compile(r"Mismatched elements: (\d{1,18}) / (\d{1,18})")
_ABSOLUTE = re.compile(rf"(?:Greatest a|A)bsolute difference: ({NUMBER}){_INDEX}{_ALLOWED}")
_RELATIVE = re.compile(rf"(?:Greatest r|R)elative difference: ({NUMBER}){_INDEX}{_ALLOWED}")
_SCALARS = re.compile(r"Expected (\S+) but got (\S+?)\.?(?: |$)")
_ATTRIBUTE = re.compile(
    r"The values for attribute '(\w+)' do not match(?:: (.{1,120}?) != (.{1,120}?)\.(?: |$))?"
)
# (rtol, atol) as assert_close picks them when a test gives none.
_DEFAULTS = {
    (1e-3, 1e-5): "float16",
    (1.6e-2, 1e-5): "bfloat16",
    (1.3e-6, 1e-5): "float32",
    (1e-7, 1e-7): "float64",
}

# `assertEqual` and `assert_allclose` up to 1.10
_OLD_PARTS = {
    MessagePart.TITLE: (
        r"Tensors failed to compare as equal|Scalars failed to compare as equal"
        r"|Not within tolerance rtol=|Attempted to compare equality of tensors with different"
    ),
    MessagePart.COUNTS: (
        r"With rtol=\S{1,30} and atol=\S{1,30} found|Found \d{1,18} different element"
    ),
}
_OLD_OPENING = "|".join(_OLD_PARTS.values())
_OLD_TOLERANCES = rf"rtol=({NUMBER})(?: and)? atol=({NUMBER})"
_OLD_COUNTS = r"[fF]ound (\d{1,18}) (?:different )?element\(s\) \(out of (\d{1,18})\)"
_OLD_NANS = r"including [1-9]\d* nan comparisons"
_OLD_WORST = (
    rf"greatest difference (?:was|of) ({NUMBER}) \((\S+) vs\. (\S+?)\)"
    r"(?:,? (?:which )?occur\w+ at index (\([\d, ]*\)|\d+))?"
)
_OLD_SCALARS = rf"Comparing (?:the \w+ part )?(\S+) and (\S+) gives a difference of ({NUMBER})"
_OLD_LOCATIONS = (
    rf"at input(\[[\d, ]*\]) \((\S+) vs\. (\S+?)\) and (\d{{1,18}}) other locations \(({NUMBER})%"
)
_OLD_ATTRIBUTE = (
    r"tensors with different (size|dtype)s(?:\. Got \w+ (.{1,80}?) and (.{1,80}?)\.(?: |$))?"
)
# Up to 1.5, assertEqual passed the largest error to unittest; 0.4 printed a factor before it.
_OLDEST = (
    rf"tensor\((?:({NUMBER}) \* )?({NUMBER})(?:[^()]{{0,60}}?dtype=torch\.(\w+))?[^()]{{0,60}}\)"
    rf" not less than or equal to ({NUMBER})"
)

# `gradcheck` and `gradgradcheck`, in slow and fast mode
_MISMATCH = r"Jacobian (?:computed with forward mode )?mismatch for output"
_GRADCHECK_PARTS = {
    MessagePart.TITLE: (
        rf"{_MISMATCH}|Backward is not reentrant|Gradients failed to compare equal for grad output"
    )
}
_JACOBIANS = rf"{_MISMATCH}|Gradients failed to compare equal"
_PLACE = r"for output (\d{1,9}) with respect to input (\d{1,9})"
_LARGEST = rf"max per-element difference \(slow mode\) is: ({NUMBER})"
_STEP = 1e-6  # gradcheck's default eps, which it does not print


def _read_assert_close(text: str) -> Message | None:
    if "attribute '" in text and (found := _ATTRIBUTE.search(text)):
        sides = {"actual": found[2], "expected": found[3]} if found[2] else {}
        return Message(MessageKind.ATTRIBUTE, detail={"attribute": found[1], **sides})
    absolute, relative = _ABSOLUTE.search(text), _RELATIVE.search(text)
    if not (absolute or relative or re.search(_TITLE, text)):
        return None
    message = Message(MessageKind.VALUES, in_dtype="Scalars are not" not in text)
    if counts := _COUNTS.search(text):
        message.note(mismatched=counts[1], total=counts[2])
    if absolute:
        message.note(max_abs=absolute[1], atol=absolute[3])
        message.worst_abs_at = index_in(absolute[2])
    if relative:
        message.note(max_rel=relative[1], rtol=relative[3])
        message.worst_rel_at = index_in(relative[2])
    if not message.in_dtype and (sides_found := _SCALARS.search(text)):
        message.expected, message.actual = scalar(sides_found[1]), scalar(sides_found[2])
    message.default_dtype = _dtype_by_tolerance(message)
    if absolute and absolute[1].isdigit() and "are not equal" in text:
        message.default_dtype = "int64"
    return message


def _dtype_by_tolerance(message: Message) -> str | None:
    return _DEFAULTS.get((message.figures.get("rtol", 0.0), message.figures.get("atol", 0.0)))


def _read_old(text: str) -> Message | None:
    if " not less than or equal to " in text and (found := re.search(_OLDEST, text)):
        message = Message(MessageKind.VALUES, dtype=found[3])
        message.note(max_abs=repr(float(found[1] or 1) * float(found[2])) if found[1] else found[2])
        message.note(atol=found[4])
        return message
    if not re.search(_OLD_OPENING, text):
        return None
    if found := re.search(_OLD_ATTRIBUTE, text):
        sides = {"actual": found[2], "expected": found[3]} if found[2] else {}
        attribute = "shape" if found[1] == "size" else found[1]
        return Message(MessageKind.ATTRIBUTE, detail={"attribute": attribute, **sides})
    message = Message(MessageKind.VALUES, non_finite=bool(re.search(_OLD_NANS, text)))
    if found := re.search(_OLD_TOLERANCES, text):
        message.note(rtol=found[1], atol=found[2])
    if found := re.search(_OLD_COUNTS, text):
        message.note(mismatched=found[1], total=found[2])
    if found := re.search(_OLD_WORST, text):
        message.note(max_abs=found[1])
        message.worst_abs_at = index_in(found[4])
        _note_pair(message, found[2], found[3])
    elif found := re.search(_OLD_SCALARS, text):
        message.note(max_abs=found[3])
        message.actual, message.expected = scalar(found[1]), scalar(found[2])
    elif found := re.search(_OLD_LOCATIONS, text):
        message.note(mismatched=str(int(found[4]) + 1))
        message.worst_abs_at = index_in(found[1])
        message.failing_share = float(found[5]) / 100
        _note_pair(message, found[2], found[3])
    is_integer = "different element(s)" in text
    message.default_dtype = "int64" if is_integer else _dtype_by_tolerance(message)
    return message


def _note_pair(message: Message, actual: str, expected: str) -> None:
    first, second = scalar(actual), scalar(expected)
    if first and second:
        message.pairs = ((first.elements[0], second.elements[0]),)


def _read_gradcheck(text: str) -> Message | None:
    if "ackward is not reentrant" in text:
        return Message(MessageKind.NOT_REENTRANT)
    if not re.search(_JACOBIANS, text):
        return None
    message = Message(MessageKind.JACOBIAN, step=_STEP)
    if place := re.search(_PLACE, text):
        message.detail = {"output": int(place[1]), "input": int(place[2])}
    if largest := re.search(_LARGEST, text):
        message.note(max_abs=largest[1].rstrip("."))
    # Fast mode prints one projection of each Jacobian, then both in full with capital letters.
    projected = _after("numerical:", text), _after("analytical:", text)
    full = _after("Numerical:", text), _after("Analytical:", text)
    message.expected, message.actual = full if all(full) else projected
    if not all(full) and (full[0] or "fast mode" in text):
        message.detail["mode"] = "fast"
    shown = [each for each in (*full, *projected) if each]
    message.dtype = next((each.dtype for each in shown if each.dtype), None)
    if any(each.closed for each in shown):
        message.default_dtype = "float32"
    return message


def _after(label: str, text: str) -> PrintedArray | None:
    start = text.find(label)
    return None if start < 0 else array_at(text, start + len(label))


ASSERT_CLOSE = Parser(
    _read_assert_close,
    _PARTS,
    hints=("are not ", "do not match", "difference"),
    cues=("Mismatched el",),
    from_torch=True,
)
OLD_ASSERT_EQUAL = Parser(
    _read_old,
    _OLD_PARTS,
    hints=("compare", "oleran", "rtol=", "Found "),
    cues=("failed to compare",),
    from_torch=True,
)
GRADCHECK = Parser(
    _read_gradcheck,
    _GRADCHECK_PARTS,
    hints=("Jacobian", "reentrant", "compare"),
    cues=("Jacobian ",),
    from_torch=True,
)
