"""Sums that skip some terms, or take them twice. Regression says which."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._program.ir import Node, argument
from ...._verdict import Finding
from ...error_model.noise import finite
from ...error_model.rules.sums import as_rows
from ..failure import FailedOutput, Hypothesis, place, unchanged

# Small enough for a linear response, and large enough to stand clear of float64 rounding.
_PROBE = 1e-6
# A term's fitted weight changes by 0 or by 1, and this is halfway.
_CHANGED = 0.5


def miscounted_terms(failure: FailedOutput) -> Iterator[Hypothesis]:
    """For the sums that give one value for each element of the output."""
    values, output = failure.exact_values, failure.program.outputs[0]
    if values is None or output.dtype.is_complex:
        return
    for node in reversed(failure.nodes("sum", "mm", "bmm")):
        result = node.results[0]
        if result.size != output.size or result.dtype.is_complex or not node.inputs[0].is_float:
            continue
        step = _PROBE * finite(values[result]).abs().max().item()
        probed = failure.predict({node: partial(_shifted, step)}) if step else None
        if probed is None:
            continue
        slope = (failure.in_sigma(probed) / step).reshape(result.shape)
        operands = [values[each] for each in node.inputs]
        along = _by_term(node, operands, slope * failure.z.reshape(result.shape))
        size = _by_term(node, [each.square() for each in operands], slope.square())
        for change in _changes_of_weight(finite(along), finite(size)):
            changes = {node: partial(_weighted, 1 + change)}
            log_choices = min(int(change.count_nonzero()) * math.log(len(change)), len(change))
            yield Hypothesis(_miscount_finding(node, change), changes, log_choices=log_choices)


def _shifted(step: float, node: Node, args: Any, kwargs: Any) -> Tensor:
    return unchanged(node, args, kwargs) + step


def _by_term(node: Node, operands: list[Tensor], weights: Tensor) -> Tensor:
    """For each term, its weighted sum over all the results."""
    if node.name == "sum":
        return weights.flatten() @ as_rows(operands[0], node.get("dim"))
    return (weights @ operands[1].mT * operands[0]).flatten(0, -2).sum(0)


def _changes_of_weight(along: Tensor, size: Tensor) -> Iterator[Tensor]:
    """The one term that helps most; then every term that is off in the same direction."""
    if len(along) < 2:
        return
    best = (2 * along.abs() - size).argmax()
    alone, sign = torch.zeros_like(along), along[best].sign()
    alone[best] = sign
    yield alone
    alike = along * sign > _CHANGED * size
    if 1 < alike.sum() <= len(along) / 2:
        yield alike * sign


def _weighted(weights: Tensor, node: Node, args: Any, kwargs: Any) -> Tensor:
    if node.name != "sum":
        return unchanged(node, (args[0] * weights, args[1]), kwargs)
    rows = as_rows(args[0], argument(node.op, args, kwargs, "dim"))
    return (rows @ weights).reshape(node.results[0].shape)


def _miscount_finding(node: Node, change: Tensor) -> Finding:
    terms = change.nonzero().flatten().tolist() or [0]
    facts = {
        "amount": len(terms),
        "first": terms[0],
        "last": terms[-1],
        "terms": len(change),
        "twice": bool(change.sum() > 0),
    }
    return Finding("bug", "terms", "miscounted_terms", facts, where=place([node]))
