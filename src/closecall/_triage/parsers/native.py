"""IREE's module and matmul checks, which print whole buffers in a syntax of their own."""

import re
from dataclasses import replace

from ..message import (
    NUMBER,
    Message,
    MessageKind,
    MessagePart,
    Parser,
    PrintedArray,
    array_at,
    scalar,
)

_IREE_PARTS = {
    MessagePart.TITLE: (
        r"Expected (?:near )?equality of these values\. |\[FAILED\] result\[\d"
        r"|the actual and expected result matrices disagree"
    ),
    MessagePart.COUNTS: r"element at index \d{1,18} \(\S{1,40} does not match",
}
_OPENING = "|".join(_IREE_PARTS.values())
_TYPE = r"((?:\d{1,18}x){0,12})(bf16|[su]?i\d+|f\d+)"
_SIDES = tuple(re.compile(rf"(?:{side}): {_TYPE}=") for side in ("lhs|actual", "rhs|expected"))
_VIEW = rf"a view of {_TYPE}"
_ELEMENT = r"element at index (\d{1,18}) \((\S+?)\) does not match the expected \((\S+?)\)"
_MATMUL = r"actual value: (\S+) expected value: (\S+)"
_TOLERANCES = rf"atol=({NUMBER}), rtol=({NUMBER})"
_ATTRIBUTE = r"(Shapes|Element types) do not match|metadata is \S+ expected"
_DIGITS = 6  # IREE prints with %G


def _read_iree(text: str) -> Message | None:
    if not re.search(_OPENING, text):
        return None
    message = Message(MessageKind.VALUES)
    labels = [side.search(text) for side in _SIDES]
    message.actual, message.expected = (label and _buffer(label) for label in labels)
    if typed := labels[0] or labels[1] or re.search(_VIEW, text):
        message.dtype = _dtype(typed[2])
        message.shape = tuple(map(int, re.findall(r"\d+", typed[1])))
    if found := re.search(_ATTRIBUTE, text):
        message.kind = MessageKind.ATTRIBUTE
        message.detail["attribute"] = "dtype" if found[1] == "Element types" else "shape"
    if found := re.search(_TOLERANCES, text):
        message.note(atol=found[1], rtol=found[2])
    found = re.search(_ELEMENT, text) or re.search(_MATMUL, text)
    if found and not (message.actual and message.expected):
        first, second = (_rounded(scalar(each)) for each in found.groups()[-2:])
        message.actual, message.expected = first, second
        message.detail["shown"] = "first"
    return message


def _buffer(label: re.Match[str]) -> PrintedArray | None:
    # Its brackets do not nest as an array's do: a matrix is [a b][c d].
    values = array_at(re.sub(r"[\[\]]", " ", label.string[label.end() :]))
    count = 1
    for size in re.findall(r"\d+", label[1]):
        count *= int(size)
    if values and len(values.elements) >= count > 0:
        values = replace(values, elements=values.elements[:count], closed=True)
    return _rounded(values)


def _rounded(values: PrintedArray | None) -> PrintedArray | None:
    if values is None:
        return None
    return replace(
        values, uncertainty=tuple(abs(each) * 5 * 10.0**-_DIGITS for each in values.elements)
    )


def _dtype(name: str) -> str:
    kinds = {"bf": "bfloat", "f": "float", "i": "int", "si": "int", "ui": "uint"}
    letters = name.rstrip("0123456789")
    return kinds[letters] + name.removeprefix(letters)


IREE = Parser(
    _read_iree,
    _IREE_PARTS,
    hints=("equality", "FAILED", "disagree", "does not match"),
    cues=("Expected near eq",),
)
