"""The ATen ops that a sample is made of, each with a call that can be run by itself."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..._tape.isolation import Call, Copier, isolated
from ..._tape.program import Op, op_name, substitute
from .samples import Sample, is_uninitialised

_BOOKKEEPING = ("detach", "alias", "lift_fresh", "_local_scalar_dense", "is_same_size")


class Primitives(TorchDispatchMode):
    def __init__(self, reference: Call) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed = reference.seed
        # Each op's largest call, which is the likeliest to show a fault.
        self._calls: dict[str, tuple[int, Sample]] = {}
        with isolated(reference) as (args, _), self:
            self.outputs = reference.function(*args)

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, op_name(op)
        size = sum(x.numel() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if name not in _BOOKKEEPING and size > self._calls.get(name, (-1,))[0]:
            given, named = Copier().copy(substitute((args, kwargs), Tensor, Tensor.detach))
            if not is_uninitialised(name, call := Sample(op, given, named, self._seed)):
                self._calls[name] = size, call
        return op(*args, **kwargs)

    @property
    def names(self) -> list[str]:
        return sorted(self._calls)

    def calls(self, views: bool) -> Iterator[tuple[str, Sample]]:
        """Those of the views, or of the others, in the order in which they first ran."""
        for name, (_, call) in self._calls.items():
            if getattr(call.op, "is_view", False) == views:
                yield name, call
