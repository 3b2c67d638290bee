"""Which rule a node gets, where that depends on more than the op's name."""

from dataclasses import replace

from ...._program.ir import Node
from .exact import DECIDES, MOVES, SATURATES
from .fallback import FALLBACK
from .registry import RULES, RoundingRule

_SCATTERS = ("index_put", "_index_put_impl", "_unsafe_index_put", "put")


def is_primitive(node: Node) -> bool:
    """Whether the node is replayed whole, and not through its parts."""
    return not rule_for(node).is_fallback


def rule_for(node: Node) -> RoundingRule:
    rule = _by_arguments(node) or RULES.get(node.name)
    if not any(value.is_float for value in (*node.inputs, *node.results)):
        return rule if rule and rule.ties else MOVES
    return rule or FALLBACK


def _by_arguments(node: Node) -> RoundingRule | None:
    name = node.name
    if name == "_to_copy" and not node.results[0].is_float:
        return DECIDES
    if name in ("add", "sub", "rsub") and node.get("alpha") != 1:
        return FALLBACK
    if name == "div" and node.get("rounding_mode") is not None:
        return FALLBACK
    if name in ("mm", "bmm") and node.get("out_dtype") is not None:
        return FALLBACK
    if name in _SCATTERS and not node.get("accumulate"):
        return MOVES
    if name in ("scatter", "scatter_reduce", "index_reduce"):
        kind = node.get("reduce")
        if kind in (None, "amax", "amin"):
            return SATURATES if kind else MOVES
        return RULES["scatter_add"] if kind in ("add", "sum") else FALLBACK
    if name == "sort" and node.get("stable"):
        return replace(RULES[name], ties="rounded")
    if name == "round" and node.get("decimals"):
        return FALLBACK
    if name in ("sgn", "abs") and node.inputs[0].dtype.is_complex:
        return RULES["hypot"]
    return None
