"""What TensorFlow's assertAllClose and assertAllEqual add to NumPy's message; assert_near."""

import re

from ..message import Form, Message
from ..numbers import NUMBER, values_at

_FAILING = tuple(re.compile(rf"not (?:close|equal) {side} = ") for side in ("lhs", "rhs"))
_DTYPE = r"dtype = (?:<dtype: ')?(\w+)"
_TENSOR = rf"tf\.Tensor\(({NUMBER}), shape=\(\), dtype=(\w+)\)"
_NEAR = rf"x and y not equal to tolerance rtol = {_TENSOR}, atol = {_TENSOR}"
_START = r"\b[xy] \(shape=\([\d, ]*\) dtype=\w+\) = '? ((?:[-+.\w]+,? ){1,64})"


def read_assert_near(text: str) -> Message | None:
    """`tf.debugging.assert_near` raises an error of its own, and shows how each array starts."""
    if not (found := re.search(_NEAR, text)):
        return None
    message = Message(Form.VALUES, dtype=found[2], detail={"shown": "start"})
    message.note(rtol=found[1], atol=found[3])
    if len(starts := re.findall(_START, f"{text} ")) == 2:
        numbers = (", ".join(re.findall(NUMBER, each)) for each in starts)
        message.actual, message.expected = (values_at(f"[{each}, ...") for each in numbers)
    return message


def add_to(message: Message, text: str) -> None:
    if found := re.search(_DTYPE, text):
        message.dtype = message.dtype or found[1]
    labels = [label.search(text) for label in _FAILING]
    actual, expected = (label and values_at(text, label.end()) for label in labels)
    # These are the failing elements, which say more than the start of an abridged array.
    if actual and expected and not (message.actual and message.actual.is_whole):
        message.actual, message.expected = actual, expected
