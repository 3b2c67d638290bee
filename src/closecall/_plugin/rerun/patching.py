"""Stand in for a function, under every name that it was imported by."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def patch(stack: ExitStack, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace one attribute with what `wrap` makes of it, until the stack closes."""
    original = getattr(owner, name)
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:  # inherited, as a tensor's methods are
        stack.callback(delattr, owner, name)
    setattr(owner, name, wrap(original))


def rebind(stack: ExitStack, stand_ins: Mapping[Function, Function]) -> None:
    """Replace these functions in the globals of every module that has them."""
    by_id = {id(original): stand_in for original, stand_in in stand_ins.items()}
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or module.__name__.startswith("closecall"):
            continue
        names = vars(module)
        for name in [name for name, item in names.items() if id(item) in by_id]:
            stack.callback(names.__setitem__, name, names[name])
            names[name] = by_id[id(names[name])]
