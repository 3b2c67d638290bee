"""The part of a measurement that does not depend on the output, kept for the next output."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Item = TypeVar("Item")


class Memo:
    """One that does not keep lets a large program be measured in bounded memory."""

    def __init__(self, keeps: bool = False) -> None:
        self.keeps = keeps
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        if not self.keeps:
            return make()
        if key not in self._items:
            self._items[key] = make()
        item: Item = self._items[key]
        return item
