"""What shows without any differences: run the same thing again, and compare."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._analysis.error_model.noise import finite
from ..._core.formats import round_up
from ..._verdict import Finding
from .draws import RandomDirections
from .orders import DerivativeOrder
from .space import ShapeChanged, Space

# A fault that strikes every other run goes unseen once in 16 times.
_RUNS = 5
# Reordered sums keep more than this share of their digits: 4e-10 in float64, 7e-5 in float32.
_KEPT_DIGITS = 0.6
# A few runs do not show the widest spread that thousands will.
_TOLERANCE_MARGIN = 8.0


@dataclass(frozen=True)
class Spread:
    largest: float
    culprit: int | str | None  # the tensor that varies by more than rounding, if one does


def spread_of(results: list[Tensor], space: Space) -> Spread:
    stack = torch.stack(results)
    gaps = finite(stack).amax(0) - finite(stack).amin(0)
    gaps[stack.isfinite().any(0) != stack.isfinite().all(0)] = math.inf
    # A tensor that is all cancellation has no digits to keep, so the others lend it a size.
    least = float(finite(stack).abs().max()) * space.format.eps ** (1 - _KEPT_DIGITS) * 4
    for spec, gap, part in zip(space.specs, space.split(gaps), space.split(stack[0]), strict=True):
        size = max(float(finite(part).abs().max()), least) if spec.size else 0.0
        if spec.size and gap.max() > space.format.eps**_KEPT_DIGITS * size:
            return Spread(float(gap.max()), spec.name)
    return Spread(float(gaps.max()), None)


class Repeats:
    def __init__(self, order: DerivativeOrder, x: Tensor, draws: RandomDirections) -> None:
        self.order, self.x = order, x
        self.values = order.value(x)
        self.seed = draws.ragged(order.seeds.size)
        if order.is_reverse:
            self.seed *= self.values.isfinite()
        self.derivative = order.derivative(x, self.seed)
        self.nondet_tol: float | None = None

    def random_values(self) -> Finding | None:
        try:
            others = [self.order.value(self.x) for _ in range(_RUNS - 1)]
        except ShapeChanged:
            return Finding("ill-posed", "random", "random_function", firm=True)
        found = spread_of([self.values, *others], self.order.outputs)
        if found.culprit is None:
            return None
        return Finding("ill-posed", "random", "random_function", firm=True)

    def race(self) -> Finding | None:
        others = [self.order.derivative(self.x, self.seed) for _ in range(_RUNS - 1)]
        found = spread_of([self.derivative, *others], self.order.derivatives)
        if found.culprit is not None:
            facts: dict[str, object] = {"runs": _RUNS, "spread": found.largest}
            facts |= {"input": found.culprit} if self.order.is_reverse else {}
            return Finding("bug", "race", "racy_derivative", facts, firm=True)
        if found.largest:
            self.nondet_tol = round_up(_TOLERANCE_MARGIN * found.largest)
        return None
