"""What `jax.test_util.check_grads` adds to NumPy's message."""

import re

from ..message import Message

_AGAINST_DIFFERENCES = r"\b(?:JVP|VJP)(?: of \w+)* (?:tangent|cotangent projection)"
_STEP = 1e-4  # jax.test_util.EPS, which it does not print


def add_to(message: Message, text: str) -> None:
    if "VP" in text or "VJP" in text:
        message.step = _STEP if re.search(_AGAINST_DIFFERENCES, text) else None
