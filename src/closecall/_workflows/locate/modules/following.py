"""Run a model again, and put the traced tensors in the place of its own at each module's edge.

So every tensor that reaches an edge was worked out by one module's own code, from the very
inputs that this code had in the model under test.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...._core.tree import Path, replaced
from ...._program import compat, ops
from ...._program.capture.recorder import Recorder
from ...._program.ir import Program, Value
from ...._program.queries import only_moves
from ...._program.tensors import same_bits
from .calls import ROOT, Edge, ModuleCall, Run
from .models import Model, tensors_of
from .pairing import ModulePairing, outputs_of


@dataclass(frozen=True)
class EdgeValue:
    edge: Edge
    tensor: Tensor  # what this run has
    value: Value | None  # how it was worked out, if the run is recorded
    traced: Tensor | None  # what the model under test had, where that is known


@contextmanager
def unseen() -> Iterator[None]:
    """Our own work, in the midst of a model's run."""
    with compat.no_dispatch_modes(), compat.no_function_modes(), torch.no_grad():
        yield


class TeacherForcing:
    def __init__(
        self,
        model: Model,
        pairing: ModulePairing,
        calls: Collection[ModuleCall],
        listen: Callable[[EdgeValue], None],
        recorder: Recorder | None,
    ) -> None:
        self.model, self.pairing, self.calls = model, pairing, calls
        self.listen, self.recorder = listen, recorder
        self._aliases = pairing.aliases if model.title == "actual" else {}

    def run(self) -> None:
        self.model.run(self._intercept, self.recorder, self.pairing.grad)

    def _intercept(
        self, call: ModuleCall, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if call not in self.calls:
            return run(args, kwargs)
        inputs = {Edge(call, "input", p): t for p, t in tensors_of((args, kwargs)).items()}
        args, kwargs = replaced((args, kwargs), self._cross(inputs))
        before = self._exits()
        returned = self._inside(call, run, args, kwargs)
        outputs = {Edge(call, "output", p): t for p, t in outputs_of(call, returned).items()}
        changes = self._cross({self._aliases.get(p, p): t for p, t in outputs.items()})
        self._leave(call)
        self._forget_exits(before)
        if call == ROOT:
            return returned
        if isinstance(returned, tuple | list):
            return replaced(returned, changes)
        return replaced((returned,), changes)[0]

    def _inside(
        self, call: ModuleCall, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return run(args, kwargs)

    def _leave(self, call: ModuleCall) -> None:
        if self.recorder:
            self.recorder.memory.prune()

    def _exits(self) -> tuple[int, int, bool] | None:
        if (recorder := self.recorder) is None:
            return None
        return len(recorder.decisions), len(recorder.read_as_numbers), recorder.has_exposed_floats

    def _forget_exits(self, before: tuple[int, int, bool] | None) -> None:
        """What a call has read out of its tensors bears on no other call."""
        if self.recorder and before:
            del self.recorder.decisions[before[0] :], self.recorder.read_as_numbers[before[1] :]
            self.recorder.has_exposed_floats = before[2]

    def _cross(self, tensors: dict[Edge, Tensor]) -> dict[Path, Tensor]:
        """The tensors that must take the place of these."""
        changes = {}
        with unseen():
            for edge, tensor in tensors.items():
                stored = self.pairing.stored(edge)
                traced = stored and self.pairing.store.get(stored)
                value = self.recorder.memory.read(tensor) if self.recorder else None
                self._hear(EdgeValue(edge, tensor, value, traced))
                is_result = edge.call == ROOT and edge.role == "output"
                if traced is None or is_result or traced.shape != tensor.shape:
                    continue
                if (twin := self._settle(tensor, value, traced)) is not tensor:
                    changes[edge.path] = twin
        return changes

    def _hear(self, at_edge: EdgeValue) -> None:
        self.listen(at_edge)

    def _settle(self, tensor: Tensor, value: Value | None, traced: Tensor) -> Tensor:
        """A tensor that holds the traced values, and has no history.

        One that was just worked out is overwritten, since its maker may use it again, as for a
        residual. One that was only passed on belongs to someone else.
        """
        traced = traced.to(tensor.dtype)
        is_new = value is not None and computes(Program([value]))
        if same_bits(tensor, traced):
            if not is_new:
                return tensor
        else:
            if not is_new or 0 in tensor.stride() or tensor.is_inference():
                tensor = torch.empty_like(tensor)
            tensor.data.copy_(traced)
        if self.recorder:
            self.recorder.memory.write(tensor, Value.leaf(traced, "input"))
        return tensor


def computes(program: Program) -> bool:
    """Whether it does more than pass values on."""
    return not all(only_moves(node) and node.name != ops.CAST for node in program.nodes)
