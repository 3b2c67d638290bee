"""What shows without finite differences: a derivative must repeat, whatever autograd does to it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.errors import InputError
from ..._core.finding import Finding
from ..._core.formats import FLOAT32, round_up
from ..._program.tensors import finite
from .orders import DerivativeOrder
from .space import RandomDirections, ShapeChanged, VectorSpace

# Derived: a fault that strikes every other run goes unseen once in 16 times.
_RUNS = 5
# Calibrated: reordered sums keep more than this share of their digits: 4e-10 in float64, 7e-5 in
# float32.
_KEPT_DIGITS = 0.6
# Calibrated: a few runs do not show the widest spread that thousands will.
_TOLERANCE_MARGIN = 8.0
# Derived: a power of two scales every rounding with it. This one takes a seed well past 1.
_LARGER = 8.0
# Calibrated: a float64 function may add in float32 inside, in an order that follows the layout.
# That is a loss, and is found as one later. Misread memory changes far more than this.
_REORDERED = 64 * FLOAT32.eps


@dataclass(frozen=True)
class RunSpread:
    largest: float
    culprit: int | str | None  # the tensor that varies by more than rounding, if one does


def spread_of(results: list[Tensor], space: VectorSpace) -> RunSpread:
    stack = torch.stack(results)
    gaps = finite(stack).amax(0) - finite(stack).amin(0)
    gaps[stack.isfinite().any(0) != stack.isfinite().all(0)] = math.inf
    # A tensor that is all cancellation has no digits to keep, so the others lend it a size.
    least = float(finite(stack).abs().max()) * space.format.eps ** (1 - _KEPT_DIGITS) * 4
    for spec, gap, part in zip(space.specs, space.split(gaps), space.split(stack[0]), strict=True):
        size = max(float(finite(part).abs().max()), least) if spec.size else 0.0
        if spec.size and gap.max() > space.format.eps**_KEPT_DIGITS * size:
            return RunSpread(float(gap.max()), spec.name)
    return RunSpread(float(gaps.max()), None)


class RepeatedRuns:
    def __init__(self, order: DerivativeOrder, x: Tensor, directions: RandomDirections) -> None:
        self.order, self.x = order, x
        self.values = order.value(x)
        self.seed = directions.ragged(order.seeds.size)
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


@dataclass(frozen=True)
class _Invariant:
    message_id: str
    cause: str
    usual: Callable[[], Tensor]
    unusual: Callable[[], Tensor]  # must give the same
    layout: str | None = None


def broken_invariant(repeats: RepeatedRuns) -> Finding | None:
    order, x = repeats.order, repeats.x
    seeds = order.seeds.native(repeats.seed)
    order.derivative_for(x, seeds)
    if order.is_reverse and not order.seeds.pack(seeds).equal(order.seeds.rounded(repeats.seed)):
        return Finding("bug", "in-place", "overwrites_seed", firm=True)
    for invariant in _invariants(repeats):
        if (facts := _failure(repeats, invariant)) is None:
            continue
        if _failure(repeats, invariant) is None:  # then it was chance, and not this treatment
            return Finding("bug", "race", "rare_fault", facts)
        return Finding(
            "bug", invariant.cause, invariant.message_id, facts | {"layout": invariant.layout}, True
        )
    return None


def _failure(repeats: RepeatedRuns, invariant: _Invariant) -> dict[str, object] | None:
    usual = invariant.usual()
    try:
        gap = invariant.unusual() - usual
    except InputError as error:
        return {"raised": str(error).partition("mode (")[2][:-1]}
    # This seed may cancel to nothing, so its error is set against a random seed's result.
    base = finite(repeats.derivative)
    found = spread_of([base, base + finite(gap)], repeats.order.derivatives)
    if found.culprit is None or found.largest <= _REORDERED * float(base.abs().max()):
        return None
    return {"input": found.culprit} if repeats.order.is_reverse else {}


def _invariants(repeats: RepeatedRuns) -> Iterator[_Invariant]:
    order, x, seed = repeats.order, repeats.x, repeats.seed

    def laid_out(seed: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        return lambda: order.derivative_for(x, [*map(lay_out, order.seeds.native(seed))])

    def plain() -> Tensor:
        return repeats.derivative

    for name, lay_out in _LAYOUTS.items():
        yield _Invariant("ignored_strides", "layout", plain, laid_out(seed, lay_out), name)
    if not order.is_reverse:
        return
    ones = torch.ones_like(seed)
    expanded = laid_out(ones, _expanded)
    yield _Invariant("ignored_strides", "layout", laid_out(ones, torch.clone), expanded, "expanded")
    if not order.derivatives.format.is_half:  # where a larger seed could overflow
        larger = laid_out(seed * _LARGER, torch.clone)
        yield _Invariant("not_linear", "scale", plain, lambda: larger() / _LARGER)
    if order.uses_transforms:
        return
    if len(order.outputs.specs) > 1:
        first = seed * (torch.arange(len(seed), device="cpu") < order.outputs.specs[0].size)
        zeroed = laid_out(first, torch.clone)
        yield _Invariant("unused_output", "undefined", zeroed, lambda: _first_only(order, x, seed))
    # Last, since it may be meant, and must then hide none of the others.
    yield _Invariant("not_reentrant", "reentrancy", plain, lambda: _second_pass(order, x, seed))


def _second_pass(order: DerivativeOrder, x: Tensor, seed: Tensor) -> Tensor:
    pull_back = order.pull_back(x)
    first = pull_back(order.seeds.native(seed))
    try:
        return pull_back(order.seeds.native(seed))
    except InputError:  # to refuse is honest
        return first


def _first_only(order: DerivativeOrder, x: Tensor, seed: Tensor) -> Tensor:
    return order.pull_back(x)(order.seeds.native(seed)[:1])


def _expanded(ones: Tensor) -> Tensor:
    """It keeps a whole storage, so that a kernel which ignores strides reads no stray memory."""
    storage = torch.zeros_like(ones).flatten()
    storage[:1] = ones.flatten()[:1]
    return storage.as_strided(ones.shape, [0] * ones.ndim)


# As they come from a stack, a cat and a transpose after the function.
_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "strided": lambda x: torch.stack([x, -2 * x], -1)[..., 0],
    "a slice of wider rows": lambda x: (
        torch.cat([x, -2 * x], -1)[..., : x.shape[-1]] if x.ndim else x
    ),
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
}
