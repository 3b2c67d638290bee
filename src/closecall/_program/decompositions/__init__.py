"""Fused ops written out in primitives, where torch's own decomposition is missing or unfit.

Each function is the mathematics in the noisiest order that a correct kernel may use. It runs
on float64 meta tensors, and takes the op's arguments by their names in its schema.
"""

from . import attention, elementwise, matmul, reductions
from .registry import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS", "attention", "elementwise", "matmul", "reductions"]
