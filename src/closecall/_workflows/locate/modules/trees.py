"""The tensors in what a module takes or returns, and how to put others in their place."""

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...._core.tree import Path, flatten


def is_plain(item: Any) -> bool:
    """Whether it is a dense tensor. A device that is written in Python has its own subclass."""
    if not isinstance(item, Tensor) or item.layout != torch.strided:
        return False
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(item)
    return not (item.is_nested or item.is_quantized or item.is_meta or is_transformed)


def tensors_of(tree: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in flatten(tree).items() if is_plain(leaf)}


def tensors_in_objects(tree: Any, seen: set[int] | None = None) -> dict[Path, Tensor]:
    """Those in the attributes of other objects, such as a language model's cache."""
    seen = set() if seen is None else seen
    found: dict[Path, Tensor] = {}
    for path, leaf in flatten(tree).items():
        is_data = not (callable(leaf) or isinstance(leaf, Tensor | ModuleType))
        if is_data and hasattr(leaf, "__dict__") and id(leaf) not in seen:
            seen.add(id(leaf))
            inside = tensors_of(vars(leaf)) | tensors_in_objects(vars(leaf), seen)
            found |= {(*path, *rest): tensor for rest, tensor in inside.items()}
    return found


def with_own_objects(tree: Any) -> Any:
    """With copies of the objects that hold state. A call fills a cache, even an empty one."""
    copies = {}
    for path, leaf in flatten(tree).items():
        if hasattr(leaf, "__dict__") and not (callable(leaf) or isinstance(leaf, Tensor)):
            memo = {id(t): t.detach().clone() for t in tensors_in_objects(leaf).values()}
            try:
                copies[path] = copy.deepcopy(leaf, memo)
            except (TypeError, RuntimeError):  # it holds a lock or a handle, and so stays shared
                continue
    return replaced(tree, copies)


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
