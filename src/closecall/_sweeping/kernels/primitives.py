"""The ATen ops that a sample is made of, each with a call that can be run by itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..._tape.execute import widen
from ..._tape.isolation import Call, Copier, isolated
from ..._tape.program import Op, op_name, substitute
from .device import UnderTest
from .samples import Sample, is_uninitialised

_BOOKKEEPING = ("detach", "alias", "lift_fresh", "_local_scalar_dense", "is_same_size")
_MAX_LEFT = 0.3  # of the error, as for any fingerprint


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


class _Borrowing(TorchDispatchMode):
    """The CPU, with some primitives taken from the back end."""

    def __init__(self, names: set[str], under_test: UnderTest) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names, self._under_test = names, under_test

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op_name(op) not in self._names:
            return op(*args, **(kwargs or {}))
        given, named = Copier().copy(substitute((args, kwargs or {}), Tensor, Tensor.detach))
        borrowed = self._under_test.run(Sample(op, given, named, 0))
        result = op(*args, **(kwargs or {}))  # for its layout, and for what it writes in place
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        for tensor, values in zip(tensors, borrowed, strict=True):
            tensor.copy_(values)
        return result


def reproduces(
    reference: Call, names: set[str], under_test: UnderTest, results: list[Tensor]
) -> bool:
    """Whether these primitives of the back end account for the error in `results`."""

    def borrowing(*args: Tensor) -> Any:
        with _Borrowing(names, under_test):
            return reference.function(*args)

    def distance(call: Call) -> float:
        pairs = zip(call.run("the reference")[0].values(), results, strict=True)
        gaps = ((widen(a) * 1.0 - widen(b) * 1.0).abs().nan_to_num(0.0) for a, b in pairs)
        return max((float(gap.max()) for gap in gaps if gap.numel()), default=0.0)

    try:
        return distance(replace(reference, function=borrowing)) < _MAX_LEFT * distance(reference)
    except (ValueError, RuntimeError):  # a run raised, or the results have another shape
        return False
