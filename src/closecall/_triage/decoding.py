"""Bytes as text, a piece at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO

from .._core.errors import InputError

_PIECE = 1 << 18  # stays in the processor's cache while it is searched several times
_HEAD = 4096
_NOT_TEXT = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
# Random bytes give about half; a log in a legacy code page or with a stray dump, far less.
_BINARY_SHARE = 0.3


def pieces(stream: IO[bytes]) -> Iterator[str]:
    """The text, with every kind of line end as a newline. Raises InputError if it is binary."""
    data = stream.read(_HEAD)
    # By a byte order mark or by where the zero bytes are, which serves for any text.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("replace")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    text = newlines.decode(data)
    if _is_binary(text):
        raise InputError("is a binary file, not a log")
    read = getattr(stream, "read1", stream.read)
    while data:
        # PowerShell's >> appends UTF-16 to UTF-8, and a crash can leave a run of zeros.
        yield text.replace("\0", "")
        data = read(_PIECE)
        text = newlines.decode(data, final=not data)
    yield text


def _is_binary(text: str) -> bool:
    if "\n" in text and "\0\n\0" in text:
        text = text.replace("\0", "")
    # Bytes taken for UTF-16 decode to sound characters, but hardly ever to ASCII.
    is_foreign = len(text) > 100 and not re.search("[ -~]{4}", text) and not text.isascii()
    return is_foreign or len(_NOT_TEXT.findall(text)) > _BINARY_SHARE * len(text)
