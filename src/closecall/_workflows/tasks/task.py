"""What each format of task is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._core.finding import Note
from ..._core.tree import substitute
from ..._program.capture.isolation import Call

Kernel = Callable[..., Any]
Allows = Callable[[tuple[Any, ...], dict[str, Any]], bool]


class Unsupported(Exception):
    """The candidate may be sound, but it cannot be built or run here."""


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype | None  # for floating-point inputs and weights
    elements: int  # a task with more is made smaller
    seed: int
    vary: Sequence[str]
    scratch: Path

    def place(self, value: Any) -> Any:
        """A Module, or the tensors among nested values, on the device and in the dtype."""
        if isinstance(value, torch.nn.Module):
            return value.to(self.device, self.dtype)
        return substitute(value, torch.Tensor, self._placed)

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = (tensor.is_floating_point() and self.dtype) or tensor.dtype
        if (tensor.device, tensor.dtype) == (self.device, dtype):
            return tensor
        return tensor.detach().to(self.device, dtype).requires_grad_(tensor.requires_grad)


@dataclass(frozen=True)
class TaskInput:
    reference: Call
    allows: Allows | None = None
    adapt: Callable[[Kernel], Kernel] = lambda kernel: kernel  # to the reference's convention
    smaller: Sequence[tuple[str, int, int]] = ()  # each size's name, and its value before and now
    workload: str | None = None


@dataclass(frozen=True)
class Task:
    example: TaskInput  # the search starts from this one
    load: Callable[[Path, str | None], Kernel]  # a candidate, by its file and its name there
    workloads: Sequence[Callable[[], TaskInput]] = ()  # the others, each to be tried as it is
    made_up: Sequence[Callable[[], TaskInput]] = ()  # likewise, but a kernel may decline these
    explain: Callable[[Kernel], Note | None] = lambda _: None  # a convention that it breaks
