"""Outputs that are the indices of chosen values. Only a value that ties may stand in."""

import torch
from torch import Tensor

from ..._arrays.compare.marks import bounds
from ..._core.formats import format_of
from ..._program.execute import evaluate
from ..._program.ir import Node, Program, Value
from ..._verdict import Finding, Where
from ..error_model.estimate import SamplingPlan
from ..measure.sampling import FIRST_SAMPLES, AnalysisConfig, error_bounds

_CHOOSERS = ("argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "nanmedian")
_KEEPS_ORDER = ("reshape", "squeeze", "unsqueeze", "clone", "detach", "alias", "_to_copy")


def _chooser(value: Value) -> tuple[Node, Value] | None:
    while value.node is not None and value.node.name in _KEEPS_ORDER:
        value = value.node.inputs[0]
    node = value.node
    if node is None or node.name not in _CHOOSERS or value is not node.results[-1]:
        return None
    gives_indices = node.name.startswith("arg") or len(node.results) == 2
    return (node, value) if gives_indices and node.inputs[0].shape and value.size else None


def wrong_choice(output: Value, actual: Tensor, config: AnalysisConfig) -> Finding | None:
    """A near-tie widens the error bound of an index, and so lets in every index between."""
    if output.is_float or actual.is_floating_point() or (found := _chooser(output)) is None:
        return None
    node, indices = found
    (due,) = evaluate(Program([indices]))
    if due.equal(given := actual.long().reshape(due.shape)):
        return None
    source = node.inputs[0]
    own = AnalysisConfig.of(
        Program([source]), config.contract, [format_of(source.dtype)], config.seed
    )
    (bound,) = error_bounds(Program([source]), own, SamplingPlan(FIRST_SAMPLES))
    x, sigma, dim = bound.exact.double(), bound.sigma, node.get("dim")
    if dim is None:
        x, sigma, dim = x.flatten(), sigma.flatten(), 0
    shape = list(x.shape)
    shape[dim] = -1
    due, given = due.reshape(shape), given.reshape(shape)
    inside = given.clamp(0, x.shape[dim] - 1)
    gap = (x.gather(dim, inside) - x.gather(dim, due)).abs()
    reach = bound.limit * sigma.gather(dim, inside).hypot(sigma.gather(dim, due))
    ordered, order = given.sort(dim)
    repeats = torch.cat([due.narrow(dim, 0, 1) < 0, ordered.diff(dim=dim) == 0], dim)
    wrong = (gap > reach) | (inside != given) | repeats.scatter(dim, order, repeats)
    if wrong.any():
        where = Where(ranges=bounds(wrong.reshape(actual.shape).numpy()), op=node.source.op)
        return Finding("bug", "element", "wrong_choice", {"amount": int(wrong.sum())}, True, where)
    if (gap > 0).any():
        return None
    return Finding("bug", "tie", "other_tie", where=Where(op=node.source.op))
