"""How a correct kernel may err at each primitive op. One module holds one family."""

from . import elementwise, exact, fallback, matmul, scatters, sums
from .registry import Error, Rule, Step
from .selection import is_primitive, rule_for

__all__ = [
    "Error",
    "Rule",
    "Step",
    "elementwise",
    "exact",
    "fallback",
    "is_primitive",
    "matmul",
    "rule_for",
    "scatters",
    "sums",
]
