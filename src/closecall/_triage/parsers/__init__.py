"""The table of message formats.

To add one, define a `Parser` beside those of its kind and name it in `PARSERS`. Most patterns stay
strings until they are used: compiling them all would slow every start.
"""

import re

from ..message import Message
from . import assertions, exceptions, native, numpy_testing, pytorch

# The first that knows a text reads it. gradcheck may quote an assert_close, and any of them may
# stand inside an exception.
PARSERS = (
    pytorch.GRADCHECK,
    pytorch.ASSERT_CLOSE,
    pytorch.OLD_ASSERT_EQUAL,
    native.IREE,
    native.GOOGLETEST,
    numpy_testing.NUMPY,
    assertions.ATTRIBUTES,
    numpy_testing.ASSERT_NEAR,
    assertions.NEAR,
    assertions.BOUND,
    assertions.ALLCLOSE,
)
# pytest's margin, also where lines were joined. No message has a lone E of its own.
_MARGIN = re.compile(r"E(?<!\SE)(?!\S)")


def read_message(text: str) -> Message:
    headline = " ".join(text.lstrip().partition("\n")[0].split())
    flat = " ".join(_MARGIN.sub(" ", text).split())
    for parser in PARSERS:
        if message := parser.read(flat):
            message.headline = exceptions.shortened(headline)
            message.from_torch = parser.from_torch or "tensor(" in flat
            return message
    return exceptions.read(headline, flat)


def figures_in(text: str) -> dict[str, float]:
    """Those of mismatched, total, max_abs, max_rel, atol and rtol that the message prints."""
    return read_message(text).plain_figures
