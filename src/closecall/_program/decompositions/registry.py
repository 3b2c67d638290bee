"""The table of decompositions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..ir import Op, named_arguments, op_name

Function = TypeVar("Function", bound=Callable[..., Any])

# Schemas call the same thing by several names; decompositions use the one on the right.
_SYNONYMS = {
    "self": "x",
    "input": "x",
    "grad_out": "grad",
    "grad_out_": "grad",
    "grad_output": "grad",
    "attn_bias": "attn_mask",
    "epsilon": "eps",
    "exponential_average_factor": "momentum",
}


@dataclass(frozen=True)
class Decomposition:
    function: Callable[..., Any]

    def bind(self, op: Op) -> Callable[..., Any]:
        """A function with the op's own signature. It passes on the arguments that are wanted."""
        wanted = inspect.signature(self.function).parameters

        def bound(*args: Any, **kwargs: Any) -> Any:
            named = {_SYNONYMS.get(k, k): v for k, v in named_arguments(op, args, kwargs).items()}
            named |= {"op": op_name(op), "arguments": (args, kwargs)}
            return self.function(**{name: named[name] for name in wanted if name in named})

        return bound


DECOMPOSITIONS: dict[str, Decomposition] = {}


def register_decomposition(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names, Decomposition(function)))
        return function

    return register
