"""`torch.testing.assert_close` and `TestCase.assertEqual`, from PyTorch 1.9 on."""

import re

from ..message import Form, Message, Stage
from ..numbers import NUMBER, index_in, scalar

_TITLE = "(?:Tensor-likes|Tensors|Scalars) are not "
HINTS = ("are not ", "do not match", "difference")
STAGES = {
    Stage.TITLE: rf"{_TITLE}(?:close|equal)|The values for attribute '\w+' do not match",
    Stage.ABSOLUTE: "Greatest absolute difference:",
    Stage.RELATIVE: "Greatest relative difference:",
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


def read(text: str) -> Message | None:
    if "attribute '" in text and (found := _ATTRIBUTE.search(text)):
        sides = {"actual": found[2], "expected": found[3]} if found[2] else {}
        return Message(Form.ATTRIBUTE, detail={"attribute": found[1], **sides})
    absolute, relative = _ABSOLUTE.search(text), _RELATIVE.search(text)
    if not (absolute or relative or re.search(_TITLE, text)):
        return None
    message = Message(Form.VALUES, in_dtype="Scalars are not" not in text)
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
    message.default_dtype = dtype_by_tolerance(message)
    if absolute and absolute[1].isdigit() and "are not equal" in text:
        message.default_dtype = "int64"
    return message


def dtype_by_tolerance(message: Message) -> str | None:
    return _DEFAULTS.get((message.figures.get("rtol", 0.0), message.figures.get("atol", 0.0)))
