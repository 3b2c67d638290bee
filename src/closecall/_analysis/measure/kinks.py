"""Ops that are flat on one side of a kink, such as ReLU, clamp and maximum.

An element just on the flat side has no noise in most samples, and yet a kernel's rounding may carry
it round the kink. Amplified samples find those elements.
"""

from ..._program.ir import Node, Program, Value
from ..error_model.rules import rule_for

_EXTREMES = ("amax", "amin")


def has_kink(program: Program) -> bool:
    """Whether a rounded value reaches such an op."""
    rounded: set[Value] = set()
    for node in program.nodes:
        rule, is_reached = rule_for(node), not rounded.isdisjoint(node.inputs)
        if is_reached and rule.saturating and not _is_shift(node):
            return True
        if is_reached or not rule.is_exact:
            rounded.update(node.results)
    return False


def _is_shift(node: Node) -> bool:
    """The maximum that a fused op such as softmax takes off, which cancels."""
    return node.name in _EXTREMES and node.source.op != node.name
