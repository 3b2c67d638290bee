"""Outputs in which every value below some size has become zero."""

import numpy as np

from ..._core.finding import Finding
from ..._core.formats import FLOAT16, FLOAT32
from .difference import Difference

# That k zeroed elements are just the k smallest happens by chance less than once in 2^k times.
_MIN_ZEROED, _FIRM_ZEROED = 8, 20
# A cast that decides the cut may have rounded by a bfloat16 ulp first.
_SLACK = 1 + 2.0**-7


def cutoff(difference: Difference) -> Finding | None:
    """Nothing else is wrong, so this is no cast, which would have rounded the rest too."""
    wrong, stored = difference.wrong, difference.format
    amount = difference.wrong_amount
    if stored is None or amount < _MIN_ZEROED or difference.actual[wrong].any():
        return None
    size = np.abs(difference.expected)
    kept = size[difference.actual != 0]
    lost = float(size[wrong].max())
    if not kept.size or lost > kept.min() * _SLACK:
        return None
    for format in (FLOAT32, FLOAT16):
        if lost <= format.tiny * _SLACK and kept.min() * _SLACK >= format.tiny:
            facts = {"amount": amount, "format": format.name, "tiny": format.tiny}
            return Finding("precision-loss", "flush-to-zero", "subnormals_flushed", facts)
    facts = {"amount": amount, "below": lost}
    return Finding("bug", "zeros", "small_values_zeroed", facts, amount >= _FIRM_ZEROED)
