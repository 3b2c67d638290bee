"""How one input differs from the example."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Shape = tuple[int, ...]
REDRAWN = "redrawn"  # other values like the example's


@dataclass(frozen=True)
class Recipe:
    """Tensors and numbers go by name. Whatever is not named is as in the example."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    values: Mapping[str, str] = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)
    history: str | None = None  # the other call that the kernel gets
    is_dirty: bool = False  # whether new memory holds NaN
    seed: int = 0

    def with_values(self, values: Mapping[str, str]) -> "Recipe":
        return replace(self, values={**self.values, **values})

    def with_layouts(self, layouts: Mapping[str, str]) -> "Recipe":
        return replace(self, layouts={**self.layouts, **layouts})

    def without(self, part: str, *names: str) -> "Recipe":
        """`part` is "values" or "layouts"."""
        kept: Any = {name: how for name, how in getattr(self, part).items() if name not in names}
        return replace(self, **{part: kept})

    @property
    def is_example(self) -> bool:
        return not (self.shapes or self.values or self.layouts or self.history)

    def __str__(self) -> str:
        return "; ".join(self._changes()) or "the example"

    def _changes(self) -> Iterator[str]:
        is_plain = not (self.shapes or self.layouts or {*self.values.values()} - {REDRAWN})
        for name in {**self.shapes, **self.values, **self.layouts}:
            shape = str(list(self.shapes[name])) if name in self.shapes else None
            parts = shape, self.values.get(name), self.layouts.get(name)
            if told := [each for each in parts if each and (is_plain or each != REDRAWN)]:
                yield f"{name} {', '.join(told)}"
        if self.history:
            yield self.history
