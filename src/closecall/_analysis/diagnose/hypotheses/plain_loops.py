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
from ..failure import Case, Change, Guess, Series
from . import intermediates
from .lost_terms import length

# A shorter loop is no more than four times as noisy as a tree, and hides little.
_MIN_TERMS = 256


def changes(case: Case, terms: Format = FLOAT32) -> dict[Node, Change]:
    """The program as such a kernel runs it. Empty if it has no long sum, or has other noise."""
    nodes, sums = case.nodes(), _long_sums(case)
    is_float32 = all(case.storage.inside(node.results[0]) is FLOAT32 for node in nodes)
    if not sums or not is_float32 or case.nodes("mm", "bmm"):
        return {}
    steps: dict[Node, Change] = dict.fromkeys(nodes, partial(intermediates.narrow_result, FLOAT32))
    return steps | dict.fromkeys(sums, partial(_loop, terms))


def narrow_terms(case: Case) -> Iterator[Series]:
    """Other terms round otherwise at every step, so the fault is replayed inside the loop."""
    for format in case.narrower:
        if found := changes(case, format):
            yield [Guess(intermediates.finding(_long_sums(case), format, "inputs"), found)]


def _long_sums(case: Case) -> list[Node]:
    return [n for n in case.nodes("sum") if length(n) >= _MIN_TERMS and n.inputs[0].is_float]


def _loop(terms: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    rows = round_to(as_rows(args[0], argument(node.op, args, kwargs, "dim")), terms).float()
    with np.errstate(all="ignore"):
        totals = np.add.accumulate(rows.numpy(), -1)[:, -1]
    return torch.from_numpy(totals).double().reshape(node.results[0].shape)
