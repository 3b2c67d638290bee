"""How a correct kernel may err at each primitive op. One module holds one family."""

from . import elementwise, fallback, matmul, scatters, sums
from .registry import OpContext, RoundingError, RoundingRule
from .selection import is_primitive, rule_for

__all__ = [
    "OpContext",
    "RoundingError",
    "RoundingRule",
    "elementwise",
    "fallback",
    "is_primitive",
    "matmul",
    "rule_for",
    "scatters",
    "sums",
]
