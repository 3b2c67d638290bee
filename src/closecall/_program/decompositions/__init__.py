"""Fused ops written out in primitives, where torch's own decomposition is missing or unfit.

Each function is the mathematics in the noisiest order that a correct kernel may use. It runs
on float64 meta tensors, and may decline its arguments by raising. It takes them by their names in
the op's schema, except that `self` is `x`; `registry` has the other synonyms. Those that
`ops.SEGMENTS` names come as lists of numbers.
"""

from . import attention, elementwise, matmul, norms, recurrent, reductions, scaled, vendors
from .registry import DECOMPOSITIONS

__all__ = [
    "DECOMPOSITIONS",
    "attention",
    "elementwise",
    "matmul",
    "norms",
    "recurrent",
    "reductions",
    "scaled",
    "vendors",
]
