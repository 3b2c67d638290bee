"""Record the ops of the model under test, each with its result."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...._core.errors import TraceError
from ...._program import compat
from ...._program.capture.recorder import Recorder
from ...._program.ir import Node, Program, Source, Value, call, only_moves
from ...._program.lower import rewrite
from ...._program.tensors import same_bits
from ..disk_store import DiskStore, Stored
from .calls import Edge, ModelSources
from .checks import EdgeCheck
from .models import Model, ModelError
from .passes import Pass
from .teacher_forcing import EdgeValue


@dataclass
class RecordedOps:
    """A program whose data is on disk until `load`, but for the model's weights."""

    program: Program
    data: dict[Value, Stored]  # of leaves and of results
    origins: dict[Value, Source]  # of leaves that were made from Python or NumPy data
    reads_floats: bool
    store: DiskStore

    def load(self) -> None:
        for leaf in self.program.leaves:
            if leaf in self.data:
                leaf.data = self.store.get(self.data[leaf])

    def alone(self, node: Node) -> Node:
        """The op on the inputs that it was given."""

        def given(value: Value) -> Value:
            if value.node is None:
                return value
            if value in self.data:
                return Value.leaf(self.store.get(self.data[value]), "input")
            return self.alone(value.node).outputs[value.node.outputs.index(value)] or value

        twin = node.copy(given)
        twin.outputs = [each and Value(each.shape, each.dtype, twin) for each in node.outputs]
        return twin


class OpRecorder(Recorder):
    def __init__(self, store: DiskStore, model: Model) -> None:
        super().__init__(sources=ModelSources(model.names))
        self._store = store
        self._weights = {compat.identity(each.untyped_storage()) for each in model.weights.values()}
        self._results: WeakKeyDictionary[Value, Stored] = WeakKeyDictionary()
        self._origins: WeakKeyDictionary[Value, Source] = WeakKeyDictionary()

    def _bind(self, node: Node, results: list[Any], written: list[Tensor]) -> None:
        super()._bind(node, results, written)
        for value, result in zip(node.outputs, results, strict=True):
            if value is not None and not only_moves(node) and not result.is_sparse:
                self._results[value] = self._store.put(result, may_repeat=False)

    def _lift(self, tensor: Tensor) -> Tensor:
        value = self.memory.read(super()._lift(tensor))
        self._origins.setdefault(value, self._sources.of(torch.ops.aten.lift_fresh.default))
        return tensor

    def steps(self, value: Value) -> RecordedOps:
        whole = Program([value])
        moved, data = {}, {}
        for leaf in whole.leaves:
            assert leaf.data is not None
            if compat.identity(leaf.data.untyped_storage()) not in self._weights:
                moved[leaf] = replace(leaf, data=None)
                data[moved[leaf]] = self._store.put(leaf.data)
        program = rewrite(whole, moved=moved)
        for old, new in zip(whole.nodes, program.nodes, strict=True):
            pairs = zip(old.results, new.results, strict=True)
            data |= {after: self._results[v] for v, after in pairs if v in self._results}
        origins = {moved.get(v, v): self._origins[v] for v in whole.leaves if v in self._origins}
        return RecordedOps(program, data, origins, bool(self.read_as_numbers), self._store)


def record_actual(run: Pass, suspects: dict[Edge, EdgeCheck]) -> dict[Edge, RecordedOps]:
    """Compiled code and some devices cannot be recorded. Their modules are still named."""
    actual, pairing = run.models.actual, run.models.pairing
    found: dict[Edge, RecordedOps] = {}
    parts: dict[Edge, list[Value]] = {}

    def visit(at_edge: EdgeValue) -> None:
        edge, value = at_edge.edge, at_edge.value
        if edge not in suspects or value is None or at_edge.traced is None:
            return
        if not (same_bits(at_edge.tensor, at_edge.traced) or suspects[edge].is_fault):
            return
        link = pairing.links.edges.get(edge)
        if link is None or link.axis is None:
            found[edge] = recorder.steps(value)
            return
        parts.setdefault(edge, []).append(value)
        if len(parts[edge]) == len(link.parts):
            found[edge] = recorder.steps(
                _joined(parts.pop(edge), link.axis, pairing.reference.shape(edge))
            )

    with suppress(ModelError, TraceError, RuntimeError):
        recorder = OpRecorder(run.models.pairing.store, actual)
        run.follow(actual, visit, recorder, {each.call for each in suspects})
    return found


def _joined(parts: list[Value], axis: int, shape: tuple[int, ...]) -> Value:
    sizes, source = list(parts[0].shape), Source("cat")
    sizes[axis] = sum(each.shape[axis] for each in parts)
    whole = call(torch.ops.aten.cat.default, (parts, axis), parts[0], source, shape=sizes)
    return call(torch.ops.aten.reshape.default, (whole, list(shape)), whole, source, shape=shape)
