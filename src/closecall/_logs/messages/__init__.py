"""A reader for each library's messages. Each declines, with None, a text that is not its own."""

import re

from ..message import Message
from . import bare, exceptions, gradcheck, iree, numpy_testing, old_torch, torch_testing

# gradcheck may quote an assert_close, and any of them may stand inside an exception.
_READERS = (gradcheck, torch_testing, old_torch, iree, numpy_testing, bare)
# The words with which a numerical message starts, or with which what is left of one does.
OPENING = "|".join(reader.OPENING for reader in _READERS if reader.OPENING)
# pytest's margin, also where lines were joined. No message has a lone E of its own.
_MARGIN = re.compile(r"(?<!\S)E(?!\S)")


def read_message(text: str) -> Message:
    headline = next((line.strip() for line in text.splitlines() if line.strip()), "")
    flat = " ".join(_MARGIN.sub(" ", text).split())
    found = next(filter(None, (reader.read(flat) for reader in _READERS)), None)
    message = found or exceptions.read(headline, flat)
    message.headline = message.headline or exceptions.shortened(headline)
    return message
