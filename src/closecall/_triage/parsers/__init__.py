"""The table of message formats.

A `Parser` is for a library whose messages tell more than their labels do: its defaults, or its own
way of printing arrays. Any other message goes to the general reader. Most patterns stay strings
until they are used: compiling them all would slow every start.
"""

import re

from ..message import Message, MessageKind
from . import assertions, exceptions, native, numpy_testing, pytorch
from .labelled import read_labelled

# The first that knows a text reads it. gradcheck may quote an assert_close, and any of them may
# stand inside an exception.
PARSERS = (
    pytorch.GRADCHECK,
    pytorch.ASSERT_CLOSE,
    pytorch.OLD_ASSERT_EQUAL,
    native.IREE,
    numpy_testing.NUMPY,
    assertions.ATTRIBUTES,
    numpy_testing.ASSERT_NEAR,
    assertions.NEAR,
    assertions.ALLCLOSE,
)
# pytest's margin, also where lines were joined. No message has a lone E of its own.
_MARGIN = re.compile(r"E(?<!\SE)(?!\S)")
_MAX_IDLE_LINES = 3


def read_message(text: str) -> Message:
    headline = " ".join(text.lstrip().partition("\n")[0].split())
    flat = " ".join(_MARGIN.sub(" ", text).split())
    for parser in PARSERS:
        if message := parser.read(flat):
            if parser is assertions.ALLCLOSE and (own := read_labelled(_own_words(text))):
                message.figures |= own.figures
            message.headline = exceptions.shortened(headline)
            message.from_torch = parser.from_torch or "tensor(" in flat
            return message
    raised = exceptions.read(headline, flat)
    if raised.kind is MessageKind.CRASH or raised.detail.get("missing"):
        return raised
    message = read_labelled(_own_words(text))
    # Any exception may quote two numbers or a NaN, but only a comparison measures an error.
    if message and (raised.kind is MessageKind.ASSERTION or _measures_an_error(message)):
        message.headline = raised.headline
        message.from_torch = message.kind is MessageKind.BOUND or "tensor(" in flat
        return message
    return raised


def _measures_an_error(message: Message) -> bool:
    return (
        bool(message.figures.keys() & {"max_abs", "max_rel", "total"})
        or "measure" in message.detail
    )


def _own_words(text: str) -> str:
    """Up to where its figures stop, since other output may follow; less pytest's operands."""
    lines, idle = [], 0
    for line in text.split("\n"):
        if where := re.match(r" *\+ +(?:where|and) [^(]*(?:\([^()]*\) = [^(]*)?", line):
            line = where[0]
        idle = 0 if re.search(r"\d|(?i:nan|inf)", line) else idle + 1
        if idle > _MAX_IDLE_LINES:
            break
        lines.append(line)
    return "\n".join(lines)


def figures_in(text: str) -> dict[str, float]:
    """Those of mismatched, total, max_abs, max_rel, atol and rtol that the message prints."""
    return read_message(text).plain_figures
