"""Take nested outputs apart, and pair them up."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

Path = tuple[int | str, ...]


class StructureMismatch(Exception):
    """Two results do not hold the same outputs."""


def flatten(tree: Any, path: Path = ()) -> dict[Path, Any]:
    """The leaves of nested tuples, lists, dicts and dataclasses. None is no output."""
    if tree is None:
        return {}
    if isinstance(tree, Mapping):
        items = [(key if isinstance(key, int) else str(key), tree[key]) for key in tree]
    elif isinstance(tree, list | tuple):
        items = list(enumerate(tree))
    elif dataclasses.is_dataclass(tree):
        items = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    else:
        return {path: tree}
    return {at: leaf for key, item in items for at, leaf in flatten(item, (*path, key)).items()}


def label(path: Path) -> int | str | None:
    """A path as `Where.output` gives it."""
    if len(path) <= 1:
        return path[0] if path else None
    return ".".join(map(str, path))


def align(actual: dict[Path, Any], expected: list[Path]) -> list[Any]:
    """The leaves of `actual` in the order of `expected`.

    Runtimes and files often lose the nesting, so leaves pair by position if either side has
    no names, and by dotted path if both have.
    """
    by_label = {str(label(path)): leaf for path, leaf in actual.items()}
    wanted = [str(label(path)) for path in expected]
    if set(by_label) == set(wanted):
        return [by_label[name] for name in wanted]
    unnamed = _is_flat_sequence(list(actual)) or _is_flat_sequence(expected)
    if len(actual) == len(expected) and unnamed:
        return list(actual.values())
    raise StructureMismatch(f"{_listing(list(actual))} where {_listing(expected)} was expected")


def _is_flat_sequence(paths: list[Path]) -> bool:
    return paths == [()] or paths == [(index,) for index in range(len(paths))]


def _listing(paths: list[Path]) -> str:
    count = f"{len(paths)} output{'' if len(paths) == 1 else 's'}"
    if _is_flat_sequence(paths):
        return count
    return f"{count} ({', '.join(str(label(path)) for path in paths[:8])})"


def replaced(tree: Any, changes: Mapping[Path, Any]) -> Any:
    """Only the containers on the way to a change are copied."""
    if not changes:
        return tree
    if () in changes:
        return changes[()]

    def under(key: int | str, item: Any) -> Any:
        return replaced(item, {path[1:]: new for path, new in changes.items() if path[0] == key})

    if isinstance(tree, list | tuple):
        items = [under(index, item) for index, item in enumerate(tree)]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    twin = copy.copy(tree) if isinstance(tree, dict) or not isinstance(tree, Mapping) else {}
    if isinstance(tree, Mapping):
        for key in tree:
            twin[key] = under(key if isinstance(key, int) else str(key), tree[key])
        return twin
    for name in {str(path[0]) for path in changes}:
        object.__setattr__(twin, name, under(name, getattr(tree, name)))
    return twin
