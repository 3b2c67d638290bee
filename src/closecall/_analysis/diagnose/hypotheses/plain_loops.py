"""Float32 sums that add one term at a time. Their noise is large, but can be replayed exactly."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.formats import FLOAT32, Format
from ...._program.ir import Node, argument
from ...error_model.noise import round_to
from ...error_model.rules.sums import as_rows
from ..failure import Change, FailedOutput, Hypothesis, Series
from . import intermediates
from .lost_terms import sum_length

# A shorter loop is no more than four times as noisy as a tree, and hides little.
_MIN_TERMS = 256


def plain_loops(failure: FailedOutput, terms: Format = FLOAT32) -> dict[Node, Change]:
    """The program as such a kernel runs it. Empty if it has no long sum, or has other noise."""
    nodes, sums = failure.nodes(), _long_sums(failure)
    is_float32 = all(failure.assignment.inside(node.results[0]) is FLOAT32 for node in nodes)
    if not sums or not is_float32 or failure.nodes("mm", "bmm"):
        return {}
    steps: dict[Node, Change] = dict.fromkeys(nodes, partial(intermediates.narrow_result, FLOAT32))
    return steps | dict.fromkeys(sums, partial(_loop, terms))


def narrow_terms(failure: FailedOutput) -> Iterator[Series]:
    """Other terms round otherwise at every step, so the fault is replayed inside the loop."""
    for format in failure.narrower:
        if found := plain_loops(failure, format):
            yield [
                Hypothesis(
                    intermediates.intermediate_finding(_long_sums(failure), format, "inputs"), found
                )
            ]


def _long_sums(failure: FailedOutput) -> list[Node]:
    return [n for n in failure.nodes("sum") if sum_length(n) >= _MIN_TERMS and n.inputs[0].is_float]


def _loop(terms: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    rows = round_to(as_rows(args[0], argument(node.op, args, kwargs, "dim")), terms).float()
    with np.errstate(all="ignore"):
        totals = np.add.accumulate(rows.numpy(), -1)[:, -1]
    return torch.from_numpy(totals).double().reshape(node.results[0].shape)
