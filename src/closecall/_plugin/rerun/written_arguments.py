"""Arguments that the code under test, or its reference, writes in place: a residual, a cache."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ..._program.capture.memory import Memory
from ..._program.capture.recorder import IsOwn
from ..._program.ir import Value
from ..._workflows.pair.comparison import Buffer, Operand
from .failure import user_frames

# Budget: the arguments of a few calls. Each is kept alive until a comparison passes.
_KEPT = 24


class _Argument(NamedTuple):
    tensor: Tensor
    name: str
    before: Value
    lines: frozenset[tuple[str, int | None]]  # of the functions that wrote it by PyTorch's ops


class WrittenArguments:
    def __init__(self, memory: Memory, is_own: IsOwn, is_plain: Callable[[Any], bool]) -> None:
        self._memory, self._is_own, self._is_plain = memory, is_own, is_plain
        self._arguments: deque[_Argument] = deque(maxlen=_KEPT)

    def note(self, tensor: Tensor, is_seen: bool) -> None:
        """It is about to be written by an op, or else to be handed to code outside PyTorch."""
        if any(_shares_memory(each.tensor, tensor) for each in self._arguments):
            return
        frames = list(takewhile(lambda frame: not self._is_own(frame.f_code), user_frames()))
        # Only what the test gave to the function that it called: any other is that function's own.
        given = self._tensors_in(frames[-1], are_parameters=True) if frames else []
        name, whole = next(((n, x) for n, x in given if _shares_memory(x, tensor)), ("", tensor))
        if name or not is_seen:
            codes = [frame.f_code for frame in frames if is_seen]
            lines = frozenset((c.co_filename, line) for c in codes for *_, line in c.co_lines())
            self._arguments.append(_Argument(whole, name, self._memory.read(whole), lines))

    def clear(self) -> None:
        self._arguments.clear()

    def buffers(self, frames: Iterable[FrameType]) -> list[Buffer]:
        """If any was written by ops: all that were noted, and the like ones that the test holds."""
        shapes = {each.tensor.shape for each in self._arguments if each.lines}
        found = [each for each in self._arguments if each.tensor.shape in shapes]
        for frame in frames if shapes else ():
            for name, tensor in self._tensors_in(frame, are_parameters=False):
                is_new = not any(_shares_memory(each.tensor, tensor) for each in found)
                if tensor.shape in shapes and is_new:
                    found.append(_Argument(tensor, name, self._memory.read(tensor), frozenset()))
        return [
            Buffer(name, before, Operand(x.detach().clone(), self._memory.read(x)), lines)
            for x, name, before, lines in found
        ]

    def _tensors_in(self, frame: FrameType, are_parameters: bool) -> list[tuple[str, Tensor]]:
        code, local = frame.f_code, frame.f_locals
        count = code.co_argcount + code.co_kwonlyargcount
        found: list[tuple[str, Any]] = []
        for name in code.co_varnames[:count] if are_parameters else list(local):
            value = local.get(name)
            items = value[:_KEPT] if isinstance(value, list | tuple) else [value]
            found += [(name, each) for each in items if self._is_plain(each)]
        return found


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()
