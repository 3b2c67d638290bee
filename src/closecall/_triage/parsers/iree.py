"""IREE's `iree-check-module`, `iree-run-module --expected_output` and matmul tests."""

import re
from dataclasses import replace

from ..message import Form, Message, Stage
from ..numbers import NUMBER, Values, scalar, values_at

HINTS = ("equality", "FAILED", "disagree", "does not match")
STAGES = {
    Stage.TITLE: (
        r"Expected (?:near )?equality of these values\. |\[FAILED\] result\[\d"
        r"|the actual and expected result matrices disagree"
    ),
    Stage.COUNTS: r"element at index \d{1,18} \(\S{1,40} does not match",
}
_OPENING = "|".join(STAGES.values())
_TYPE = r"((?:\d{1,18}x){0,12})(bf16|[su]?i\d+|f\d+)"
_SIDES = tuple(re.compile(rf"(?:{side}): {_TYPE}=") for side in ("lhs|actual", "rhs|expected"))
_VIEW = rf"a view of {_TYPE}"
_ELEMENT = r"element at index (\d{1,18}) \((\S+?)\) does not match the expected \((\S+?)\)"
_MATMUL = r"actual value: (\S+) expected value: (\S+)"
_TOLERANCES = rf"atol=({NUMBER}), rtol=({NUMBER})"
_ATTRIBUTE = r"(Shapes|Element types) do not match|metadata is \S+ expected"
_DIGITS = 6  # IREE prints with %G


def read(text: str) -> Message | None:
    if not re.search(_OPENING, text):
        return None
    message = Message(Form.VALUES)
    labels = [side.search(text) for side in _SIDES]
    message.actual, message.expected = (label and _buffer(label) for label in labels)
    if typed := labels[0] or labels[1] or re.search(_VIEW, text):
        message.dtype = _dtype(typed[2])
        message.shape = tuple(map(int, re.findall(r"\d+", typed[1])))
    if found := re.search(_ATTRIBUTE, text):
        message.form = Form.ATTRIBUTE
        message.detail["attribute"] = "dtype" if found[1] == "Element types" else "shape"
    if found := re.search(_TOLERANCES, text):
        message.note(atol=found[1], rtol=found[2])
    found = re.search(_ELEMENT, text) or re.search(_MATMUL, text)
    if found and not (message.actual and message.expected):
        first, second = (_rounded(scalar(each)) for each in found.groups()[-2:])
        message.actual, message.expected = first, second
        message.detail["shown"] = "first"
    return message


def _buffer(label: re.Match[str]) -> Values | None:
    # Its brackets do not nest as an array's do: a matrix is [a b][c d].
    values = values_at(re.sub(r"[\[\]]", " ", label.string[label.end() :]))
    count = 1
    for size in re.findall(r"\d+", label[1]):
        count *= int(size)
    if values and len(values.elements) >= count > 0:
        values = replace(values, elements=values.elements[:count], closed=True)
    return _rounded(values)


def _rounded(values: Values | None) -> Values | None:
    if values is None:
        return None
    return replace(values, slack=tuple(abs(each) * 5 * 10.0**-_DIGITS for each in values.elements))


def _dtype(name: str) -> str:
    kinds = {"bf": "bfloat", "f": "float", "i": "int", "si": "int", "ui": "uint"}
    letters = name.rstrip("0123456789")
    return kinds[letters] + name.removeprefix(letters)
