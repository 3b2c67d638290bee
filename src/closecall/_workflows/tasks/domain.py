"""The inputs that a solution must handle: a definition's shapes, within its constraints."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.errors import InputError
from .definitions import Axes, Definition, Workload
from .task import Kernel


@dataclass(frozen=True)
class Domain:
    definition: Definition
    axes: Axes
    example: dict[str, Any]
    varied: dict[str, Tensor]  # the search sees only these

    @classmethod
    def of(
        cls, definition: Definition, axes: Axes, example: dict[str, Any], workload: Workload
    ) -> "Domain":
        """Scalars stay. So do offsets and page tables, whose rules no definition states in full."""
        drawn = workload.of_type("random")
        varied = {
            name: value
            for name, value in example.items()
            if isinstance(value, Tensor)
            and (name in drawn or value.dtype not in (torch.int32, torch.int64))
        }
        return cls(definition, axes, example, varied)

    def of_varied(self, function: Kernel) -> Kernel:
        """`function` takes all the inputs."""

        def with_the_rest(*args: Any) -> Any:
            given = dict(zip(self.varied, args, strict=True))
            inputs = (given.get(name, value) for name, value in self._copies().items())
            return function(*inputs)

        # Reports name an argument by its parameter.
        kind = inspect.Parameter.POSITIONAL_ONLY
        with suppress(ValueError):  # not a name that Python allows
            signature = inspect.Signature([inspect.Parameter(name, kind) for name in self.varied])
            vars(with_the_rest)["__signature__"] = signature
        return with_the_rest

    def _copies(self) -> dict[str, Any]:
        return {
            name: value.clone() if isinstance(value, Tensor) and name not in self.varied else value
            for name, value in self.example.items()
        }

    def allows(self, args: tuple[Any, ...], _: dict[str, Any]) -> bool:
        definition, inputs = (
            self.definition,
            self.example | dict(zip(self.varied, args, strict=True)),
        )
        try:
            axes = definition.axes_of(list(inputs.values()), self.axes)
        except InputError:
            return False
        if not all(self._fits(name, value, axes) for name, value in inputs.items()):
            return False
        return definition.broken(axes | inputs) <= definition.broken(self.axes | self.example)

    def _fits(self, name: str, value: Any, axes: Axes) -> bool:
        declared, was = self.definition.inputs[name], self.example[name]
        if not isinstance(was, Tensor):  # an integer that equals an axis may be that axis
            tied = (axes[axis] for axis, size in self.axes.items() if size == was)
            return type(was) is not int or all(size == was for size in tied)
        if was.shape != self.definition.shape(declared, self.axes):  # its own maker's departure
            return bool(value.shape == was.shape)
        return bool(value.shape == self.definition.shape(declared, axes))
