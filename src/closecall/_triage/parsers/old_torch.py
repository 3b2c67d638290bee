"""PyTorch's `assertEqual` and `assert_allclose` up to 1.10."""

import re

from ..message import Form, Message, Stage
from ..numbers import NUMBER, index_in, scalar
from .torch_testing import dtype_by_tolerance

HINTS = ("compare", "oleran", "rtol=", "Found ")
STAGES = {
    Stage.TITLE: (
        r"Tensors failed to compare as equal|Scalars failed to compare as equal"
        r"|Not within tolerance rtol=|Attempted to compare equality of tensors with different"
    ),
    Stage.COUNTS: r"With rtol=\S{1,30} and atol=\S{1,30} found|Found \d{1,18} different element",
}
_OPENING = "|".join(STAGES.values())
_TOLERANCES = rf"rtol=({NUMBER})(?: and)? atol=({NUMBER})"
_COUNTS = r"[fF]ound (\d{1,18}) (?:different )?element\(s\) \(out of (\d{1,18})\)"
_NANS = r"including [1-9]\d* nan comparisons"
_WORST = (
    rf"greatest difference (?:was|of) ({NUMBER}) \((\S+) vs\. (\S+?)\)"
    r"(?:,? (?:which )?occur\w+ at index (\([\d, ]*\)|\d+))?"
)
_SCALARS = rf"Comparing (?:the \w+ part )?(\S+) and (\S+) gives a difference of ({NUMBER})"
_LOCATIONS = (
    rf"at input(\[[\d, ]*\]) \((\S+) vs\. (\S+?)\) and (\d{{1,18}}) other locations \(({NUMBER})%"
)
_ATTRIBUTE = (
    r"tensors with different (size|dtype)s(?:\. Got \w+ (.{1,80}?) and (.{1,80}?)\.(?: |$))?"
)

# Up to 1.5, assertEqual passed the largest error to unittest; 0.4 printed a factor before it.
_OLDEST = (
    rf"tensor\((?:({NUMBER}) \* )?({NUMBER})(?:[^()]{{0,60}}?dtype=torch\.(\w+))?[^()]{{0,60}}\)"
    rf" not less than or equal to ({NUMBER})"
)


def read(text: str) -> Message | None:
    if " not less than or equal to " in text and (found := re.search(_OLDEST, text)):
        message = Message(Form.VALUES, dtype=found[3])
        message.note(max_abs=repr(float(found[1] or 1) * float(found[2])) if found[1] else found[2])
        message.note(atol=found[4])
        return message
    if not re.search(_OPENING, text):
        return None
    if found := re.search(_ATTRIBUTE, text):
        sides = {"actual": found[2], "expected": found[3]} if found[2] else {}
        attribute = "shape" if found[1] == "size" else found[1]
        return Message(Form.ATTRIBUTE, detail={"attribute": attribute, **sides})
    message = Message(Form.VALUES, non_finite=bool(re.search(_NANS, text)))
    if found := re.search(_TOLERANCES, text):
        message.note(rtol=found[1], atol=found[2])
    if found := re.search(_COUNTS, text):
        message.note(mismatched=found[1], total=found[2])
    if found := re.search(_WORST, text):
        message.note(max_abs=found[1])
        message.worst_abs_at = index_in(found[4])
        _note_pair(message, found[2], found[3])
    elif found := re.search(_SCALARS, text):
        message.note(max_abs=found[3])
        message.actual, message.expected = scalar(found[1]), scalar(found[2])
    elif found := re.search(_LOCATIONS, text):
        message.note(mismatched=str(int(found[4]) + 1))
        message.worst_abs_at = index_in(found[1])
        message.failing_share = float(found[5]) / 100
        _note_pair(message, found[2], found[3])
    is_integer = "different element(s)" in text
    message.default_dtype = "int64" if is_integer else dtype_by_tolerance(message)
    return message


def _note_pair(message: Message, actual: str, expected: str) -> None:
    first, second = scalar(actual), scalar(expected)
    if first and second:
        message.pairs = ((first.elements[0], second.elements[0]),)
