"""Turn the content of --inputs into the arguments of one call of the reference."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays.convert import Array
from .._arrays.io.files import Saved, position
from .._arrays.io.pairing import listing
from .._core.errors import InputError
from .tensors import as_tensor

_PYTHON_SCALARS = (np.bool_, np.int64, np.float64, np.complex128)


class Arguments(NamedTuple):
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}


def unpack_arguments(saved: Saved, path: Path) -> Arguments:
    content = saved.content
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    elif not isinstance(content, Mapping):
        content = {0: content}
    if saved.format != "pt":
        # With nothing but scalars in the file, they are the data and not its settings.
        settings = saved.format == "npz" and any(array.ndim for array in content.values())
        content = {
            key: array.item() if settings and _is_setting(array) else _tensor(array, key, path)
            for key, array in content.items()
        }
    elif _is_recorded_call(content):
        return Arguments(tuple(content["args"]), dict(content.get("kwargs", {})))
    numbered = {index: content[key] for key in content if (index := position(key)) is not None}
    named = {str(key): content[key] for key in content if position(key) is None}
    if sorted(numbered) != list(range(len(content) - len(named))):
        keys = listing([key for key in content if position(key) is not None])
        raise InputError(f"{path} numbers its arrays {keys}; they must run from 0 with no gap")
    return Arguments(tuple(numbered[index] for index in sorted(numbered)), named)


def _is_setting(array: Array) -> bool:
    """np.savez(..., eps=1e-5, dim=-1) turns Python's scalars into arrays of no dimensions."""
    return array.ndim == 0 and (array.dtype.kind == "U" or array.dtype in _PYTHON_SCALARS)


def _tensor(array: Array, key: object, path: Path) -> torch.Tensor:
    return as_tensor(array, f"{key!r} in {path}" if isinstance(key, str) else str(path))


def _is_recorded_call(content: Mapping[Any, Any]) -> bool:
    """torch.save({"args": args, "kwargs": kwargs}, file), as a hook or a wrapper would write."""
    return (
        set(content) <= {"args", "kwargs"}
        and isinstance(content.get("args"), list | tuple)
        and isinstance(content.get("kwargs", {}), Mapping)
    )


def match(given: Arguments, reference: Callable[..., Any], path: Path | None) -> Arguments:
    """Fit the arguments to the reference's parameters. Names are never paired by guesswork."""
    function = reference.forward if isinstance(reference, torch.nn.Module) else reference
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # PyTorch's built-in functions do not tell
        signature = inspect.signature(lambda *args, **kwargs: None)
    args, kwargs = list(given.args), dict(given.kwargs)
    parameters = list(signature.parameters.values())
    # A .safetensors file must name even a lone array, so that name may mean nothing.
    if not args and len(kwargs) == 1 and not kwargs.keys() & signature.parameters.keys():
        lone = Arguments(tuple(kwargs.values()))
        if _misfit(signature, lone) is None:
            return lone
    for parameter in parameters[len(args) :]:
        if parameter.kind != parameter.POSITIONAL_ONLY or parameter.name not in kwargs:
            break
        args.append(kwargs.pop(parameter.name))
    matched = Arguments(tuple(args), kwargs)
    if (reason := _misfit(signature, matched)) is None:
        return matched
    takes = f"the reference takes ({', '.join(map(_written, parameters))})"
    if path is None:
        raise InputError(f"{takes}; give its arguments with --inputs FILE")
    raise InputError(f"{path} holds {_holding(given)}, but {takes}: {reason}")


def _misfit(signature: inspect.Signature, arguments: Arguments) -> str | None:
    try:
        signature.bind(*arguments.args, **arguments.kwargs)
    except TypeError as error:
        return str(error)
    return None


def _written(parameter: inspect.Parameter) -> str:
    """Without annotation or default, either of which can fill a screen."""
    bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    return bare if parameter.default is parameter.empty else f"{bare}=..."


def _holding(given: Arguments) -> str:
    amount = len(given.args)
    unnamed = f"{amount} unnamed value{'' if amount == 1 else 's'}" if amount else ""
    return " and ".join(filter(None, [unnamed, listing(list(given.kwargs))])) or "nothing"
