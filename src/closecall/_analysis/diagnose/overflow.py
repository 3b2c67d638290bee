"""A step of the reference itself leaves the range of its format, although the result fits."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import Format
from ..._program.ir import Node
from ..._verdict import Finding
from .failure import FailedOutput, place, unchanged


def out_of_range(failure: FailedOutput) -> Finding | None:
    """Found if the elements that such a step spoils are the only wrong ones."""
    values = failure.exact_values or {}
    formats = {
        n: failure.assignment.inside(n.results[0])
        for n in failure.nodes() + failure.nodes("_to_copy")
    }
    spoilt = [n for n, f in formats.items() if values and _leaves_range(values[n.results[0]], f)]
    output = (
        failure.predict({n: partial(_in_range, formats[n]) for n in spoilt}) if spoilt else None
    )
    if output is None:
        return None
    bound = failure.bound
    affected = bound.z(bound.error(output)).abs().flatten() > bound.limit
    wrong = failure.z.abs() > bound.limit
    is_lost = ~output.isfinite().flatten() & ~failure.actual.double().isfinite().flatten()
    agrees = is_lost | ((failure.z - failure.in_sigma(output)).abs() <= bound.limit)
    if not wrong.any() or (wrong & ~(affected & agrees)).any():
        return None
    facts = {"format": formats[spoilt[0]].name, "step": spoilt[0].name}
    return Finding("ill-posed", "non-finite", "step_overflows", facts, True, place(spoilt[:1]))


def _leaves_range(x: Tensor, format: Format) -> bool:
    return not x.is_complex() and bool((_limited(x, format) != x).logical_and_(x == x).any())


def _limited(x: Tensor, format: Format) -> Tensor:
    x = torch.where(x.abs() > format.largest, x * math.inf, x)
    return torch.where(x.abs() <= format.tiny * format.unit, x * 0, x)


def _in_range(format: Format, node: Node, args: Any, kwargs: Any) -> Tensor:
    return _limited(unchanged(node, args, kwargs), format)
