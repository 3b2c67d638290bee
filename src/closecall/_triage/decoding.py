"""Bytes as text, a piece at a time. charset-normalizer names the encoding, from the first piece."""

import codecs
import io
from collections.abc import Iterator
from operator import attrgetter
from typing import IO

from charset_normalizer import from_bytes

from .._core.errors import InputError

_PIECE = 1 << 18  # stays in the processor's cache while it is searched several times
# Each needs a byte order mark or leaves ASCII as it is, so a wrong guess hides no failure. Left
# to choose among all, the library takes some runs of dots and rules for UTF-16. "ascii" is not
# here, since more than that may follow the first piece.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
# The library's default of 0.2 suits prose. Rules and colours reach 1, and binary data 2.5 or more.
_MAX_MESS = 2.0
# It looks at many short stretches, so that one progress bar does not speak for the log.
_STRETCHES, _STRETCH_LENGTH = 32, 32


def pieces(stream: IO[bytes]) -> Iterator[str]:
    """The text, with every kind of line end as a newline. Raises InputError if it is binary."""
    blocks = _blocks(stream)
    data = next(blocks, b"")
    decoder = codecs.getincrementaldecoder(_encoding(data))("replace")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    while data:
        # A crash can leave a run of zeros, and each log in a concatenation brings its own mark.
        yield newlines.decode(data).replace("\0", "").replace("\ufeff", "")
        data = next(blocks, b"")
    yield newlines.decode(b"", final=True)


def _encoding(start: bytes) -> str:
    sample = _whole_characters(start)
    matches = from_bytes(
        sample,
        steps=_STRETCHES,
        chunk_size=_STRETCH_LENGTH,
        threshold=_MAX_MESS,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,  # a log may quote any `charset=`
    )
    if not matches or (sample and not any(sample)):
        raise InputError("is a binary file, not a log; if it is a log, save it again as UTF-8")
    # `best()` asks which looks most like prose, and finds an emoji less so than its four bytes.
    return max(matches, key=attrgetter("multi_byte_usage")).encoding


def _whole_characters(data: bytes) -> bytes:
    """Without a character that the end cuts in two, for which the library rejects an encoding."""
    end = len(data) - len(data) % 4
    while end and not data[end - 2 : end].isascii():
        end -= 4
    return data[:end] or data


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """All but the last are whole pieces, however little a pipe or a decompressor gives at once."""
    read, block = getattr(stream, "read1", stream.read), b""
    try:
        while data := read(_PIECE - len(block)):
            block += data
            if len(block) == _PIECE:
                yield block
                block = b""
    except Exception:
        if block:  # what came before the damage still counts
            yield block
        raise
    yield block
