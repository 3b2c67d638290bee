"""The ops that the model under test ran, each with the result that it gave."""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...._program import compat
from ...._program.capture.recorder import Recorder
from ...._program.ir import Node, Program, Source, Value
from ...._program.lower import rewrite
from ...._program.queries import only_moves
from ..disk_store import DiskStore, Stored
from .calls import ModelSources
from .models import Model


@dataclass
class RecordedOps:
    """A program whose data is on disk until `load`, but for the model's weights."""

    program: Program
    data: dict[Value, Stored]  # of leaves and of results
    exit: Source | None  # where values came back from outside PyTorch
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
        self._exits: WeakKeyDictionary[Value, Source] = WeakKeyDictionary()

    def _bind(self, node: Node, results: list[Any], written: list[Tensor]) -> None:
        super()._bind(node, results, written)
        for value, result in zip(node.outputs, results, strict=True):
            if value is not None and not only_moves(node) and not result.is_sparse:
                self._results[value] = self._store.put(result, may_repeat=False)

    def _lift(self, tensor: Tensor) -> Tensor:
        value = self.memory.read(super()._lift(tensor))
        if value.role == "opaque":
            self._exits[value] = self._sources.of(torch.ops.aten.lift_fresh.default)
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
        exit = next((self._exits[each] for each in whole.leaves if each in self._exits), None)
        return RecordedOps(program, data, exit, bool(self.read_as_numbers), self._store)
