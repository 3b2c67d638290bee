"""Causes that show without a search: overflow, truncation, a range of values, wrong indices."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays.compare.difference import Difference
from ..._arrays.compare.location import locate
from ..._arrays.compare.masks import bounds
from ..._arrays.convert import Array
from ..._core.finding import Finding, Where
from ..._core.formats import BFLOAT16, FLOAT32, Format, format_of
from ..._core.thresholds import HANDFUL
from ..._program import ops
from ..._program.execute import evaluate
from ..._program.ir import Node, Program, Value
from ..._program.tensors import finite, widen
from ..error_model.estimate import SamplingPlan
from ..error_model.noise import round_to, ulp
from ..measure.sampling import FIRST_SAMPLES, AnalysisConfig, error_bounds
from .failure import FailedOutput, place, unchanged, with_argument

# Derived: a right kernel lands on the truncated side of a value about half the time, so that 95% of
# 32 values or more is no accident.
_TRUNCATED_SHARE, _MIN_VALUES = 0.95, 32
# Budget: each candidate is a sort of the whole output.
_MAX_KEYS, _MAX_SORTED = 6, 2**18


def out_of_range(failure: FailedOutput) -> Finding | None:
    """Found if the elements that such a step spoils are the only wrong ones."""
    values = failure.exact_values or {}
    formats = {
        n: failure.assignment.inside(n.results[0])
        for n in failure.nodes() + failure.nodes(ops.CAST)
    }
    spoilt = [n for n, f in formats.items() if values and _leaves_range(values[n.results[0]], f)]
    output = (
        failure.predict({n: partial(_in_range, formats[n]) for n in spoilt}) if spoilt else None
    )
    if output is None:
        return None
    bound = failure.bound
    affected = bound.z(bound.error(output)).abs().flatten() > bound.limit
    wrong = failure.wrong
    is_lost = ~output.isfinite().flatten() & ~failure.actual.double().isfinite().flatten()
    agrees = is_lost | ((failure.z - failure.in_sigma(output)).abs() <= bound.limit)
    if not wrong.any() or (wrong & ~(affected & agrees)).any():
        return None
    facts = {"format": formats[spoilt[0]].name, "step": spoilt[0].name}
    return Finding("ill-posed", "non-finite", "step_overflows", facts, True, place(spoilt[:1]))


def saturated_cast(failure: FailedOutput) -> Finding | None:
    """Beyond float8's range, PyTorch's cast gives infinity or NaN, and a GPU's may saturate."""
    values = failure.exact_values or {}
    formats = {node: node.results[0].format for node in failure.nodes(ops.QUANTISE) if values}
    spoilt = [n for n, f in formats.items() if (values[n.inputs[0]].abs() > f.largest).any()]
    output = (
        failure.predict({n: partial(_saturated, formats[n]) for n in spoilt}) if spoilt else None
    )
    if output is None or output.is_complex() or not failure.wrong.any():
        return None
    # Where the exact result is not finite it has no sigma, and one 16-bit step has to do.
    format, bound = failure.bound.format or FLOAT32, failure.bound
    room = (bound.limit * finite(bound.sigma)).maximum(ulp(output, format))
    room = room.where(bound.exact.isfinite(), room.maximum(BFLOAT16.eps * output.abs()))
    if not ((widen(failure.actual) - output).abs() <= room).flatten()[failure.wrong].all():
        return None
    facts = {"format": formats[spoilt[0]].name, "largest": formats[spoilt[0]].largest}
    return Finding("ill-posed", "non-finite", "saturated_cast", facts, True, place(spoilt[:1]))


def _saturated(format: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    return with_argument(0, args[0].clamp(-format.largest, format.largest), node, args, kwargs)


def _leaves_range(x: Tensor, format: Format) -> bool:
    return not x.is_complex() and bool((_limited(x, format) != x).logical_and_(x == x).any())


def _limited(x: Tensor, format: Format) -> Tensor:
    x = torch.where(x.abs() > format.largest, x * math.inf, x)
    return torch.where(x.abs() <= format.tiny * format.unit, x * 0, x)


def _in_range(format: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    return _limited(unchanged(node, args, kwargs), format)


def truncated_store(failure: FailedOutput) -> Finding | None:
    format, exact = failure.bound.format, failure.bound.exact
    if format is None or exact.is_complex():
        return None
    cut = round_to(exact, format, toward_zero=True)
    is_informative = (cut != round_to(exact, format)) & exact.isfinite()
    is_cut = failure.actual.double() == cut
    if is_informative.sum() < _MIN_VALUES or is_cut.double().mean() < _TRUNCATED_SHARE:
        return None
    if is_cut[is_informative].double().mean() < _TRUNCATED_SHARE:
        return None
    return Finding("precision-loss", format.name, "truncated_store", {"format": format.name}, True)


def wrong_range(program: Program, difference: Difference, by_result: bool) -> Finding | None:
    """The wrong elements are those at which an input, or the result, lies in one interval."""
    if difference.actual.shape != difference.shape or difference.actual.size > _MAX_SORTED:
        return None
    inputs = (v.data for v in program.leaves if v.role == "input" and v.data is not None)
    small = (widen(x).numpy() for x in inputs if x.numel() <= difference.actual.size)
    spread = (_spread_over(x, difference.shape) for x in small)
    keys = [("input", key) for key in islice(chain.from_iterable(spread), _MAX_KEYS)]
    for of, key in keys + [("exact result", difference.expected)] * by_result:
        for is_size in (False, True) if key.dtype.kind != "c" else (True,):
            if span := _wrong_interval(difference, (np.abs(key) if is_size else key).ravel()):
                facts = {"of": of, "is_size": is_size, "low": span[0], "high": span[1]}
                where = Where(ranges=difference.ranges)
                return Finding("bug", None, "wrong_range", facts, where=where)
    return None


def _spread_over(x: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """An input at each element of the output, in each way that their dimensions line up."""
    x = x.squeeze()
    for dims in combinations(range(len(shape)), x.ndim) if x.ndim and x.dtype != bool else ():
        if x.shape == tuple(shape[dim] for dim in dims):
            others = tuple(dim for dim in range(len(shape)) if dim not in dims)
            yield np.broadcast_to(np.expand_dims(x, others), shape)


def _wrong_interval(difference: Difference, key: Array) -> list[float] | None:
    order = np.argsort(key, kind="stable")
    arrays = difference.actual, difference.expected, difference.sigma
    actual, expected, sigma = (each.ravel()[order] for each in arrays)
    run = locate(replace(difference, actual=actual, expected=expected, sigma=sigma))
    if not (run and run.message_id == "wrong_run" and run.firm):
        return None
    inside = np.unique(key[order[run.facts["first"] : run.facts["last"] + 1]])
    # One wrong row has one value of a row's input, and so is an interval of it.
    return inside[[0, -1]].tolist() if len(inside) > HANDFUL else None


def _chooser(value: Value) -> tuple[Node, Value] | None:
    while value.node is not None and value.node.name in ops.KEEPS_ORDER:
        value = value.node.inputs[0]
    node = value.node
    if node is None or node.name not in ops.GIVES_INDICES or value is not node.results[-1]:
        return None
    gives_indices = node.name in ops.GIVES_ONLY_INDICES or len(node.results) == 2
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
