"""A reader for each library's messages. Each declines, with None, a text that is not its own.

Their patterns stay strings until they are used: compiling them all would slow every start.
"""

import re

from ..message import Message, Stage
from . import bare, exceptions, googletest, gradcheck, iree, numpy_testing, old_torch, torch_testing

# gradcheck may quote an assert_close, and any of them may stand inside an exception.
_READERS = (
    gradcheck,
    torch_testing,
    old_torch,
    iree,
    googletest,
    numpy_testing,
    bare,  # last, since it takes any assertion
)
_OF_TORCH = (gradcheck, torch_testing, old_torch)
# The words with which each part of a numerical message starts.
STAGES = {
    stage: "|".join(reader.STAGES[stage] for reader in _READERS if stage in reader.STAGES)
    for stage in Stage
    if stage is not Stage.EXCEPTION
}
# Each part holds one of its reader's plain words, which are ten times as quick to search for.
HINTS = "|".join(
    dict.fromkeys(re.escape(word) for reader in (exceptions, *_READERS) for word in reader.HINTS)
)
# pytest's margin, also where lines were joined. No message has a lone E of its own.
_MARGIN = re.compile(r"E(?<!\SE)(?!\S)")


def read_message(text: str) -> Message:
    headline = " ".join(text.lstrip().partition("\n")[0].split())
    flat = " ".join(_MARGIN.sub(" ", text).split())
    for reader in _READERS:
        message: Message | None = reader.read(flat)
        if message:
            message.headline = exceptions.shortened(headline)
            message.from_torch = reader in _OF_TORCH or "tensor(" in flat
            return message
    return exceptions.read(headline, flat)


def figures_in(text: str) -> dict[str, float]:
    """Those of mismatched, total, max_abs, max_rel, atol and rtol that the message prints."""
    figures = read_message(text).figures
    return {name: value if type(value) is int else float(value) for name, value in figures.items()}
