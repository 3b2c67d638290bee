"""What autograd may do to a backward pass, which one plain call never does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._analysis.error_model.noise import finite
from ..._core.errors import InputError
from ..._core.formats import FLOAT32
from ..._verdict import Finding
from .orders import Level
from .repeats import Repeats, spread

# A power of two scales every rounding with it. This one takes a seed well past 1.
_LARGER = 8.0
# A float64 function may add in float32 inside, in an order that follows the layout. That is a
# loss, and is found as one later. Misread memory changes far more than this.
_REORDERED = 64 * FLOAT32.eps


@dataclass(frozen=True)
class _Trial:
    topic: str
    cause: str
    usual: Callable[[], Tensor]
    unusual: Callable[[], Tensor]  # must give the same
    layout: str | None = None


def bad_manners(repeats: Repeats) -> Finding | None:
    level, x = repeats.level, repeats.x
    seeds = level.seeds.native(repeats.seed)
    level.derivative_for(x, seeds)
    if level.is_reverse and not level.seeds.pack(seeds).equal(level.seeds.rounded(repeats.seed)):
        return Finding("bug", "in-place", "overwrites_seed", firm=True)
    for trial in _trials(repeats):
        if (facts := _failure(repeats, trial)) is None:
            continue
        if _failure(repeats, trial) is None:  # then it was chance, and not this treatment
            return Finding("bug", "race", "rare_fault", facts)
        return Finding("bug", trial.cause, trial.topic, facts | {"layout": trial.layout}, True)
    return None


def _failure(repeats: Repeats, trial: _Trial) -> dict[str, object] | None:
    usual = trial.usual()
    try:
        gap = trial.unusual() - usual
    except InputError as error:
        return {"raised": str(error).partition("mode (")[2][:-1]}
    # The trial's seed may cancel to nothing, so its error is set against a random seed's result.
    base = finite(repeats.derivative)
    found = spread([base, base + finite(gap)], repeats.level.derivatives)
    if found.culprit is None or found.largest <= _REORDERED * float(base.abs().max()):
        return None
    return {"input": found.culprit} if repeats.level.is_reverse else {}


def _trials(repeats: Repeats) -> Iterator[_Trial]:
    level, x, seed = repeats.level, repeats.x, repeats.seed

    def laid_out(seed: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        return lambda: level.derivative_for(x, [*map(lay_out, level.seeds.native(seed))])

    def plain() -> Tensor:
        return repeats.derivative

    for name, lay_out in _LAYOUTS.items():
        yield _Trial("ignored_strides", "layout", plain, laid_out(seed, lay_out), name)
    if not level.is_reverse:
        return
    ones = torch.ones_like(seed)
    expanded = laid_out(ones, _expanded)
    yield _Trial("ignored_strides", "layout", laid_out(ones, torch.clone), expanded, "expanded")
    if not level.derivatives.format.is_half:  # where a larger seed could overflow
        larger = laid_out(seed * _LARGER, torch.clone)
        yield _Trial("not_linear", "scale", plain, lambda: larger() / _LARGER)
    if not level.uses_transforms:
        yield _Trial("not_reentrant", "reentrancy", plain, lambda: _second_pass(level, x, seed))
        if len(level.outputs.slots) > 1:
            first = seed * (torch.arange(len(seed), device="cpu") < level.outputs.slots[0].size)
            zeroed = laid_out(first, torch.clone)
            yield _Trial("unused_output", "undefined", zeroed, lambda: _first_only(level, x, seed))


def _second_pass(level: Level, x: Tensor, seed: Tensor) -> Tensor:
    pull_back = level.pull_back(x)
    first = pull_back(level.seeds.native(seed))
    try:
        return pull_back(level.seeds.native(seed))
    except InputError:  # to refuse is honest
        return first


def _first_only(level: Level, x: Tensor, seed: Tensor) -> Tensor:
    return level.pull_back(x)(level.seeds.native(seed)[:1])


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
