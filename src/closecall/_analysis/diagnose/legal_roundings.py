"""Roundings that a correct kernel may do, and that can lean one way just as a fault does."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core.formats import FLOAT32, Format
from ..._core.thresholds import explains
from ..._core.tree import substitute
from ..._program import ops
from ..._program.ir import Node, argument, sum_length
from ..error_model.assignment import constant_positions, rounded, with_range, with_rounded
from ..error_model.noise import round_to
from ..error_model.rules.matmul import operand_format
from ..error_model.rules.sums import as_rows
from .failure import Change, FailedOutput, Hypothesis, Series, distinct, kinds_of, unchanged
from .hypotheses.low_precision import cut_operands, intermediate_finding, narrow_result

# Calibrated: a shorter loop is no more than four times as noisy as a tree, and hides little.
_MIN_TERMS = 256


def whole_kernels(failure: FailedOutput) -> Iterator[Mapping[Node, Change]]:
    """Common kernels, whose rounding a replay repeats closely."""
    matmuls = failure.nodes(*ops.MATMULS)
    cuts = {node: operand_format(node, failure.contract, failure.arithmetic) for node in matmuls}
    if any(cuts.values()):
        for truncated in (False, True):
            yield {node: partial(cut_operands, cut, truncated) for node, cut in cuts.items() if cut}
    if loops := plain_loops(failure):
        yield loops


def roundings(failure: FailedOutput) -> Iterator[Mapping[Node, Change]]:
    """Each kind of step alone, and then all together."""
    formats = {node: failure.assignment.inside(node.results[0]) for node in failure.nodes()}
    narrow = [node for node, format in formats.items() if format.is_half]
    with_constants = [n for n in formats if constant_positions(n)]
    divisions = [node for node in with_constants if _divides_by_constant(node)]
    for nodes, change in (
        (with_constants, _rounded_constants),
        (divisions, _rounded_reciprocal),
        (narrow, _rounded_step),
    ):
        for group in distinct(*kinds_of(nodes), nodes):
            yield {
                node: partial(change, with_range(formats[node], node.results[0])) for node in group
            }


def gives_the_error(failure: FailedOutput) -> bool:
    """A few rounded statistics move whole rows, and some fault among a hundred then fits too."""
    outputs = (failure.predict(changes) for changes in roundings(failure))
    errors = (failure.in_sigma(failure.stored(output)) for output in outputs if output is not None)
    return any(explains(float((failure.z - error).norm()), failure.size) for error in errors)


def _divides_by_constant(node: Node) -> bool:
    return node.name == "div" and constant_positions(node) == [1] and node.args[1] != 0


def _rounded_constants(format: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    return unchanged(node, with_rounded(args, constant_positions(node), format), kwargs)


def _rounded_reciprocal(format: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    product: Tensor = args[0] * rounded(1 / args[1], format)
    return product


def _rounded_step(format: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    """Its inputs too, since a stored variance absorbs an epsilon that is under half its ulp."""

    def store(x: Tensor) -> Tensor:
        return round_to(x, format) if x.is_floating_point() else x

    return store(unchanged(node, substitute(args, Tensor, store), kwargs))


def plain_loops(failure: FailedOutput, terms: Format = FLOAT32) -> dict[Node, Change]:
    """The program as such a kernel runs it. Empty if it has no long sum, or has other noise."""
    nodes, sums = failure.nodes(), _long_sums(failure)
    is_float32 = all(failure.assignment.inside(node.results[0]) is FLOAT32 for node in nodes)
    if not sums or not is_float32 or failure.nodes(*ops.MATMULS):
        return {}
    steps: dict[Node, Change] = dict.fromkeys(nodes, partial(narrow_result, FLOAT32))
    return steps | dict.fromkeys(sums, partial(_loop, terms))


def narrow_terms(failure: FailedOutput) -> Iterator[Series]:
    """Other terms round otherwise at every step, so the fault is replayed inside the loop."""
    for format in failure.narrower:
        if found := plain_loops(failure, format):
            yield [Hypothesis(intermediate_finding(_long_sums(failure), format, "inputs"), found)]


def _long_sums(failure: FailedOutput) -> list[Node]:
    return [n for n in failure.nodes("sum") if sum_length(n) >= _MIN_TERMS and n.inputs[0].is_float]


def _loop(terms: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    rows = round_to(as_rows(args[0], argument(node.op, args, kwargs, "dim")), terms).float()
    with np.errstate(all="ignore"):
        totals = np.add.accumulate(rows.numpy(), -1)[:, -1]
    return torch.from_numpy(totals).double().reshape(node.results[0].shape)
