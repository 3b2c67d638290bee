"""What `tf.test.TestCase.assertAllClose` and `assertAllEqual` add to NumPy's message."""

import re

from ..message import Message
from ..numbers import values_at

_FAILING = tuple(re.compile(rf"not (?:close|equal) {side} = ") for side in ("lhs", "rhs"))
_DTYPE = r"dtype = (?:<dtype: ')?(\w+)"


def add_to(message: Message, text: str) -> None:
    if found := re.search(_DTYPE, text):
        message.dtype = message.dtype or found[1]
    labels = [label.search(text) for label in _FAILING]
    actual, expected = (label and values_at(text, label.end()) for label in labels)
    # These are the failing elements, which say more than the start of an abridged array.
    if actual and expected and not (message.actual and message.actual.is_whole):
        message.actual, message.expected = actual, expected
