"""What one call does underneath, as its ATen ops show."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ...._program import schemas
from ...._program.capture.recorder import tensors_in
from ...._program.capture.sources import Sources
from ...._program.ir import Op, Source, argument, op_name

_COPIES = ("clone", "_unsafe_view", "lift_fresh", "lift_fresh_copy", "_local_scalar_dense")


@dataclass
class Effects:
    computing: list[Source] = field(default_factory=list)
    writes: set[Any] = field(default_factory=set)
    is_repeatable: bool = True  # it neither draws random numbers nor leaves memory unset


class EffectObserver(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sources = Sources()
        self.effects = Effects()
        # By memory. Tensors made under inference_mode have no version counter of their own.
        self.versions: dict[Any, int] = {}

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if not isinstance(op, torch._ops.HigherOrderOperator):
                self._note(op, args, kwargs)
            return op(*args, **kwargs)

    def _note(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = schemas.written_arguments(op, args, kwargs)
        for tensor in tensors_in([argument(op, args, kwargs, name) for name in names]):
            self.effects.writes.add(memory := memory_of(tensor))
            self.versions[memory] = self.versions.get(memory, 0) + 1
        if schemas.draws_random_numbers(op, args, kwargs):
            self.effects.is_repeatable = False
        if not (op.is_view or op_name(op) in _COPIES or is_unset(op_name(op))):
            self.effects.computing.append(self.sources.of(op))


def is_unset(name: str) -> bool:
    return name.removeprefix("new_").startswith("empty")


def memory_of(tensor: Tensor) -> Any:
    is_plain = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if is_plain else id(tensor)
