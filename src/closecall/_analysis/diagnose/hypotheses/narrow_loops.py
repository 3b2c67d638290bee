"""Narrow accumulators in ops that are not plain sums: scatters, pools, means and products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._program.ir import Node, argument, leaves, substitute
from ...error_model.rules import rule_for
from ...error_model.rules.scatters import average, scattered_sum
from ...error_model.rules.sums import as_rows
from ..failure import FailedOutput, Hypothesis, kinds_of, torch_dtype, unchanged
from .accumulators import accumulator_finding, narrower_than_allowed

# Beyond these a simulation would take seconds.
_MAX_LOOP_STEPS, _MAX_TERMS = 2**16, 2**24
_PASSES = 100  # over the terms, mostly to sort them
_EXACT = 1e-6  # of float64 arithmetic on positions below _MAX_TERMS, with room to spare


def narrow_loops(failure: FailedOutput) -> Iterator[Hypothesis]:
    for nodes in kinds_of([node for node in failure.nodes() if _may_accumulate(node)]):
        ways: list[Callable[..., Tensor]] = [_product if nodes[0].name == "prod" else _sum]
        if nodes[0].get("reduce") == "mean":
            ways.append(partial(_sum, counts_too=True))
        for way in ways:
            for format in narrower_than_allowed(failure):
                failure.work_left -= _PASSES * sum(v.size for node in nodes for v in node.inputs)
                change = partial(way, torch_dtype(format))
                yield Hypothesis(
                    accumulator_finding(nodes, format),
                    dict.fromkeys(nodes, change),
                    way is _product,
                )


def _may_accumulate(node: Node) -> bool:
    rule = rule_for(node)
    is_small = all(value.size <= _MAX_TERMS for value in node.inputs)
    sums = rule.model in (scattered_sum, average) or node.get("reduce") == "mean"
    return is_small and not node.results[0].dtype.is_complex and (sums or node.name == "prod")


@dataclass(frozen=True)
class _TermTable:
    """An op as `weights * (starts + the sum of each row of table)`."""

    table: Tensor
    starts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, node: Node, args: Any, kwargs: Any) -> "_TermTable | None":
        """Its gradient says where each term goes. None if some term goes to several places."""
        floats = [x for x in leaves((args, kwargs)) if torch.is_tensor(x) and x.is_floating_point()]
        source = floats[0] if "backward" in node.name else floats[-1]
        with torch.enable_grad():
            blank = torch.zeros_like(source, requires_grad=True)
            given, named = substitute((args, kwargs), Tensor, lambda x: blank if x is source else x)
            base = node.op(*given, **named).flatten()
            marks = torch.ones_like(base), torch.arange(len(base), dtype=base.dtype)
            weight, marked = (
                torch.autograd.grad(base, blank, mark, retain_graph=True)[0].flatten()
                for mark in marks
            )
        is_used = weight != 0
        weight, places = weight[is_used], (marked / weight)[is_used]
        if not len(places) or (places - places.round()).abs().max() > _EXACT:
            return None
        places, order = places.round().long().sort(stable=True)
        turns = torch.arange(len(places)) - torch.searchsorted(places, places)
        steps = int(turns.max()) + 1
        if steps > _MAX_LOOP_STEPS or steps * len(base) > _MAX_TERMS:
            return None
        table = base.new_zeros(len(base), steps)
        table[places, turns] = source.flatten()[is_used][order]
        weights = torch.ones_like(base).index_put((places,), weight[order])
        return cls(table, base.detach() / weights, weights)


def _sum(
    dtype: torch.dtype, node: Node, args: Any, kwargs: Any, counts_too: bool = False
) -> Tensor:
    exact = unchanged(node, args, kwargs)
    try:
        terms = _TermTable.of(node, args, kwargs)
    except RuntimeError:  # it has no derivative
        terms = None
    if terms is None:
        return exact
    total = terms.starts.to(dtype)
    for column in terms.table.unbind(1):
        total = (total + column).to(dtype)
    weights = terms.weights
    if counts_too:  # a count stops where adding 1 is a tie
        weights = weights.clamp_min(torch.finfo(dtype).eps / 2)
    return (total * weights).reshape(exact.shape)


def _product(dtype: torch.dtype, node: Node, args: Any, kwargs: Any) -> Tensor:
    dim = argument(node.op, args, kwargs, "dim")
    rows = as_rows(args[0].double(), None if dim is None else [dim])
    if rows.shape[-1] > _MAX_LOOP_STEPS:
        return unchanged(node, args, kwargs)
    total = torch.ones((), dtype=dtype)
    for column in rows.unbind(-1):
        total = (column * total).to(dtype)
    return total.double().expand(rows.shape[:-1]).reshape(node.results[0].shape)
