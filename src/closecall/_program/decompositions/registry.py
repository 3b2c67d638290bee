"""The table of decompositions. None is given a call with an argument that it does not know."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from .. import compat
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
    "cu_seqlens_q": "cum_seq_q",
    "cu_seqlens_k": "cum_seq_k",
    "epsilon": "eps",
    "exponential_average_factor": "momentum",
}
# They choose an algorithm, or the results' dtype, shape or number, which lowering takes from the
# recording. They change no exact value.
_HARMLESS = """
    dtype out_dtype half_to_float keepdim non_blocking output_mask grad_input_mask benchmark
    deterministic cudnn_enabled allow_tf32 use_fast_accum
"""
# Cited: the defaults of these switches, which some schemas leave out.
_OFF = {"dropout_p": 0, "return_debug_mask": False}


@dataclass(frozen=True)
class Decomposition:
    function: Callable[..., Any]
    ignored: frozenset[str]

    @cached_property
    def wanted(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters) - self.ignored

    def unknown_arguments(self, op: Op, args: Any, kwargs: dict[str, Any]) -> list[str]:
        """Those that the call sets, and that it neither takes nor is known to do without."""
        if "arguments" in self.wanted:
            return []
        known = self.wanted | self.ignored | set(_HARMLESS.split())
        unset = {each.name: each.default_value for each in compat.schema(op).arguments} | _OFF
        return [
            name
            for name, given in named_arguments(op, args, kwargs).items()
            if _SYNONYMS.get(name, name) not in known
            and given is not None
            and (unset[name] is None or given != unset[name])
        ]

    def bind(self, op: Op) -> Callable[..., Any]:
        """A function with the op's own signature."""

        def bound(*args: Any, **kwargs: Any) -> Any:
            if unknown := self.unknown_arguments(op, args, kwargs):
                raise NotImplementedError(unknown)
            named = {_SYNONYMS.get(k, k): v for k, v in named_arguments(op, args, kwargs).items()}
            named |= {"op": op_name(op), "arguments": (args, kwargs)}
            return self.function(**{name: named[name] for name in self.wanted if name in named})

        return bound


DECOMPOSITIONS: dict[str, Decomposition] = {}


def register_decomposition(*names: str, ignores: str = "") -> Callable[[Function], Function]:
    """`ignores` names arguments that have no bearing on the values, whatever they are."""

    def register(function: Function) -> Function:
        decomposition = Decomposition(function, frozenset(ignores.split()))
        DECOMPOSITIONS.update(dict.fromkeys(names, decomposition))
        return function

    return register
