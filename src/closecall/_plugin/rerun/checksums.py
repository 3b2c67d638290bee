"""What a test was given, in brief, to tell whether its second run had the same."""

import inspect
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from .failure import is_library

# Budget: the elements of one array, the items of one container, and containers within each other.
_SAMPLED, _MAX_ITEMS, _MAX_DEPTH = 64, 32, 3
# No subclasses: to read one may compute, or wait for another process.
_ARRAYS = ("Tensor", "Parameter", "ndarray", "ArrayImpl")

Path = tuple[str, ...]  # a variable, and the keys that lead to an array inside it


def input_checksums(item: pytest.Item) -> dict[Path, int]:
    """Of its fixtures and parameters, and of the globals and attributes that its code names."""
    named = dict(getattr(item, "funcargs", None) or {})
    if isinstance(function := inspect.unwrap(getattr(item, "function", len)), FunctionType):
        named = _named_by(function, getattr(item, "cls", None)) | named
    return dict(each for name, value in named.items() for each in _checksums((name,), value))


def changed(first: dict[Path, int], again: dict[Path, int]) -> list[str]:
    """What only one run has, such as an entry in a cache, is no change."""
    return sorted({path[0] for path in first.keys() & again.keys() if first[path] != again[path]})


def _named_by(function: FunctionType, cls: type | None) -> dict[str, Any]:
    """Also through the user's functions that it calls, and the user's modules."""
    found: dict[str, Any] = {}
    functions = [function]
    for each in islice(functions, _MAX_ITEMS):  # the list grows meanwhile
        names = sorted(_names_in(each.__code__))
        modules = (each.__globals__.get(name) for name in names)
        spaces = [each.__globals__, *(vars(m) for m in modules if type(m) is ModuleType)]
        spaces += map(vars, cls.__mro__ if cls else ())
        for space in spaces:
            if is_library(space):
                continue
            for name in filter(space.__contains__, names):
                found.setdefault(name, value := space[name])
                if type(value) is FunctionType and value not in functions:
                    functions.append(value)
    return found


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def _checksums(path: Path, value: Any) -> Iterator[tuple[Path, int]]:
    kind = type(value)
    with suppress(Exception):  # as for a sparse tensor, or one without data
        if kind is float:
            yield path, zlib.crc32(repr(value).encode())
        elif kind.__name__ in _ARRAYS and value.dtype != object:
            flat = (value.detach() if hasattr(value, "detach") else value).reshape(-1)
            yield path, zlib.crc32(repr(flat[:: len(flat) // _SAMPLED + 1].tolist()).encode())
        elif len(path) <= _MAX_DEPTH:
            for key, item in islice(_items(value), _MAX_ITEMS):
                yield from _checksums((*path, str(key)), item)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, list | tuple):
        yield from enumerate(value)
    elif issubclass(kind, dict):
        yield from value.items()
    elif hasattr(kind, "named_parameters"):
        yield from value.named_parameters()
