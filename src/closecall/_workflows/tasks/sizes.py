"""Halve a task's sizes until it is small enough, in an order that keeps most faults in reach."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

# Budget: no size goes below the first pair until it must; then none goes below the second. Each
# is (for a batch size, for any other). At 128 a size still fills the usual tile.
_FLOORS = ((128, 128), (4, 32), (2, 8))
# Budget: rows are alike, whereas a long sum has faults of its own; so a batch size goes first.
_BATCH_WEIGHT = 64
# Budget: a step that saves less only makes the task less like itself.
_LEAST_SAVING = 0.03


def fitted(
    sizes: Mapping[Key, int], cost: Callable[[dict[Key, int]], float | None], budget: float
) -> list[dict[Key, int]]:
    """The sizes after each step, from those given. `cost` is None where they do not go together."""
    steps = [dict(sizes)]
    cost = _remembering(cost)
    present = cost(steps[0]) or 0
    for batch_floor, floor in _FLOORS:
        settled: set[Key] = set()
        minor: set[Key] = set()  # these save little now, and more once others have shrunk
        while present > budget:
            now = steps[-1]
            weights = {
                key: size * (_BATCH_WEIGHT if _is_batch(key) else 1)
                for key, size in now.items()
                if key not in settled and size // 2 >= (batch_floor if _is_batch(key) else floor)
            }
            if not weights:
                break
            largest = max(weights, key=weights.__getitem__)
            alone = cost(now | {largest: now[largest] // 2})
            # Sizes that must be equal may be written as two numbers, and others keep a ratio.
            twins = tuple(key for key in now if now[key] == now[largest])
            pairs = [(largest, key) for key in weights if key != largest and alone is None]
            for group in dict.fromkeys([(largest,), twins, *pairs]):
                trial = now | {key: now[key] // 2 for key in group}
                if (found := cost(trial)) is not None and found < present * (1 - _LEAST_SAVING):
                    steps.append(trial)
                    present, settled = found, settled - minor
                    break
            else:
                settled.add(largest)
                if alone is not None and alone < present:
                    minor.add(largest)
    return steps


def _is_batch(key: Hashable) -> bool:
    return "batch" in str(key).lower()


def _remembering(
    cost: Callable[[dict[Key, int]], float | None],
) -> Callable[[dict[Key, int]], float | None]:
    cached = cache(lambda items: cost(dict(items)))
    return lambda sizes: cached(tuple(sizes.items()))
