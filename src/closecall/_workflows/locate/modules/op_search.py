"""From a suspect module to its guilty ops: record each with its result, and judge it alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...._analysis.casts import Casts
from ...._core.errors import TraceError
from ...._core.finding import Finding
from ...._program import compat
from ...._program.capture.recorder import Recorder
from ...._program.execute import evaluate_as_recorded
from ...._program.ir import Node, Program, Source, Value, is_arithmetic, only_moves
from ...._program.lower import rewrite
from ...._program.tensors import same_bits
from ..disk_store import DiskStore, Stored
from .calls import Edge, ModelSources
from .checks import Divergence, EdgeCheck, compare_formulas, other_settings, with_figures_of
from .models import Model, ModelError
from .passes import ModelPair, Pass, is_weight
from .teacher_forcing import EdgeValue

# Calibrated: thousands of ops are judged where a module is. One that the module's own check did not
# miss needs a reproduction, or an error that no rough sigma accounts for.
_CLEAR_RMS = 4.0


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


@dataclass(frozen=True)
class ModuleCulprit:
    check: EdgeCheck
    source: Source | None = None
    reference: Source | None = None  # where the reference does otherwise


@dataclass
class OpCulprits:
    culprits: list[ModuleCulprit]
    # The first culprit's ops on its own inputs, and what it gave.
    case: tuple[Value, Tensor] | None = None


def find_guilty_ops(run: Pass, checks: list[EdgeCheck]) -> OpCulprits:
    """Checks that failed, and those that passed with other bits or by other code.

    In 16 bits a wrong epsilon may not change one bit at this input, and still be wrong.
    """

    def is_same(check: EdgeCheck) -> bool:
        return check.is_shared and run.models.look_alike(check.owner.module)

    suspects = {
        check.edge: check
        for check in checks
        if check.is_fault or not (is_weight(check.edge) or is_same(check))
    }
    found = OpCulprits([])
    if not suspects:
        return found
    models, steps = run.models, _record_actual(run, suspects)

    def visit(at_edge: EdgeValue) -> None:
        check = suspects.get(at_edge.edge)
        if check is None or at_edge.value is None or at_edge.traced is None:
            return
        run.show(check.owner, "op by op")
        search = _OpSearch(models, check, at_edge, steps.pop(at_edge.edge, None))
        try:
            culprits = list(search.culprits(bool(recorder.read_as_numbers)))
        except Exception:  # noqa: BLE001 - the module's own verdict stands, without its op
            culprits = (
                [(ModuleCulprit(check), at_edge.value, at_edge.traced)] if check.is_fault else []
            )
        del suspects[at_edge.edge]
        for culprit, value, observed in culprits:
            found.culprits.append(culprit)
            found.case = found.case or (value, observed)

    recorder = Recorder(sources=ModelSources(models.reference.names))
    with suppress(ModelError, TraceError):
        run.follow(models.reference, visit, recorder, {each.call for each in suspects})
    found.culprits += [ModuleCulprit(check) for check in suspects.values() if check.is_fault]
    return found


def _record_actual(run: Pass, suspects: dict[Edge, EdgeCheck]) -> dict[Edge, RecordedOps]:
    """Compiled code and some devices cannot be recorded. Their modules are still named."""
    actual = run.models.actual
    found: dict[Edge, RecordedOps] = {}

    def visit(at_edge: EdgeValue) -> None:
        if at_edge.edge not in suspects or at_edge.value is None or at_edge.traced is None:
            return
        is_same_run = same_bits(at_edge.tensor, at_edge.traced)
        if is_same_run or suspects[at_edge.edge].is_fault:
            found[at_edge.edge] = recorder.steps(at_edge.value)

    with suppress(ModelError, TraceError, RuntimeError):
        recorder = OpRecorder(run.models.pairing.store, actual)
        run.follow(actual, visit, recorder, {each.call for each in suspects})
    return found


class _OpSearch:
    def __init__(
        self, models: ModelPair, check: EdgeCheck, at_edge: EdgeValue, steps: RecordedOps | None
    ) -> None:
        assert at_edge.value is not None and at_edge.traced is not None
        self.models, self.check, self.steps = models, check, steps
        self.value, self.own, self.traced = at_edge.value, at_edge.tensor, at_edge.traced
        self.program = Program([at_edge.value])

    def culprits(self, reads_floats: bool) -> Iterator[tuple[ModuleCulprit, Value, Tensor]]:
        check, steps = self.check, self.steps
        kernels, divergence = [], None
        if steps is not None and not check.is_placed and self.own.shape == self.traced.shape:
            steps.load()
            kernels = list(self._faulty_kernels(steps))
            divergence = self._divergence(steps, reads_floats or steps.reads_floats)
            # Several changed constants are several faults. One is better told by the whole.
            if divergence and len(changed := list(self._changed_ops(steps))) > 1:
                yield from (*changed, *kernels)
                return
        if divergence or (check.is_fault and not kernels):
            yield self._whole(divergence), self.value, self.traced
        yield from kernels

    def _faulty_kernels(self, steps: RecordedOps) -> Iterator[tuple[ModuleCulprit, Value, Tensor]]:
        """Ops whose result is not what their own inputs give."""
        nodes = [node for node in steps.program.nodes if is_arithmetic(node)]
        if len(nodes) < 2 and not self.check.is_fault:
            return
        used = {*steps.program.consumers, *steps.program.outputs}
        for node in nodes:
            for result, value in zip(node.results, steps.alone(node).results, strict=True):
                if result not in used or result not in steps.data:
                    continue
                observed = steps.store.get(steps.data[result])
                if _cpu_repeats(value, observed):
                    continue
                finding, _ = self.models.judge.assess(value, observed, observed)
                is_clear = finding.facts.get("rms_z", 0) > _CLEAR_RMS or self.check.is_fault
                if finding.is_fault and (is_clear or finding.firm):
                    culprit = ModuleCulprit(replace(self.check, finding=finding), node.source)
                    yield culprit, value, observed
                    break

    def _changed_ops(self, steps: RecordedOps) -> Iterator[tuple[ModuleCulprit, Value, Tensor]]:
        """Ops that give another result with the reference's settings, on their own inputs."""
        for node, due in other_settings(steps.program, self.program):
            if (stored := steps.data.get(node.results[0])) is None:
                continue
            own, observed = steps.alone(node), steps.store.get(stored)
            right = due.copy(dict(zip(due.inputs, own.inputs, strict=True)).__getitem__)
            right.outputs = [v and Value(v.shape, v.dtype, right) for v in due.outputs]
            programs = Program(own.results[:1]), Program(right.results[:1])
            with suppress(TraceError):
                if divergence := compare_formulas(programs, (observed, observed), (False, False)):
                    finding = _other_formula(divergence)
                    culprit = ModuleCulprit(
                        replace(self.check, finding=finding, is_shared=False),
                        node.source,
                        due.source,
                    )
                    yield culprit, right.results[0], observed

    def _divergence(self, steps: RecordedOps, reads_floats: bool) -> Divergence | None:
        doubts = reads_floats, self.check.can_jump and not self.check.is_fault
        try:
            return compare_formulas((steps.program, self.program), (self.traced, self.own), doubts)
        except TraceError:
            return None

    def _whole(self, divergence: Divergence | None) -> ModuleCulprit:
        check = self.check
        if check.is_placed:
            return ModuleCulprit(check)
        check = replace(check, is_shared=check.is_shared and not divergence)
        finding = check.finding
        if divergence and (not finding.is_fault or _is_vague(finding)):
            other = _other_formula(divergence).at(ranges=finding.where.ranges)
            finding = with_figures_of(finding, other)
        if names := self._changed_weights():
            other = Finding("bug", "weights", "other_weights", {"names": names}, firm=True)
            return ModuleCulprit(
                replace(check, finding=with_figures_of(finding, other)), self._last()
            )
        source = self._exit_or_cast(finding) or self._on_line(divergence) or self._last()
        return ModuleCulprit(
            replace(check, finding=finding), source, divergence.reference if divergence else None
        )

    def _changed_weights(self) -> list[str]:
        used = {_storage(leaf.data) for leaf in self.program.leaves if leaf.data is not None}
        theirs = self.models.actual.weights
        return [
            name
            for name, own in self.models.reference.weights.items()
            if _storage(own) in used
            and name in theirs
            and (theirs[name].shape, theirs[name].dtype) == (own.shape, own.dtype)
            and not same_bits(theirs[name], own)
            and not same_bits(theirs[name], own.permute(*reversed(range(own.ndim))))
        ]

    def _exit_or_cast(self, finding: Finding) -> Source | None:
        if self.steps is None:
            return None
        if self.steps.exit:
            return replace(self.steps.exit, op="a kernel outside PyTorch")
        lossy = Casts.of(self.steps.program, self.value.format).lossy
        return lossy[0].source if lossy and finding.kind == "precision-loss" else None

    def _on_line(self, divergence: Divergence | None) -> Source | None:
        """In `y[:4] *= 2` the two part at the slice, and the product says more."""
        if divergence is None or (first := divergence.actual) is None or self.steps is None:
            return None
        nodes = filter(is_arithmetic, self.steps.program.nodes)
        same = [
            n.source for n in nodes if (n.source.file, n.source.line) == (first.file, first.line)
        ]
        return first if not same or any(each.op == first.op for each in same) else same[0]

    def _last(self) -> Source | None:
        """The op that the judge names if the module has one like it, or else its last."""
        nodes = self.steps.program.nodes if self.steps else []
        # On a device that cannot be recorded.
        if not nodes and self.models.look_alike(self.check.owner.module):
            own = [node for node in self.program.nodes if is_arithmetic(node)]
            return own[0].source if len(own) == 1 else None
        placed = [node for node in nodes if node.source.file]
        named = self.check.finding.where.op
        likely = [node for node in placed if node.source.op == named]
        likely = likely or [node for node in placed if is_arithmetic(node)] or placed
        return likely[-1].source if likely else None


def _other_formula(divergence: Divergence) -> Finding:
    return Finding("bug", "formula", "other_formula", {"gap": divergence.gap}, firm=True)


def _is_vague(finding: Finding) -> bool:
    return not finding.firm and (finding.kind != "bug" or finding.cause is None)


def _storage(tensor: Tensor) -> Any:
    return compat.identity(tensor.untyped_storage())


def _cpu_repeats(value: Value, observed: Tensor) -> bool:
    """Whether this is just what PyTorch's CPU kernel gives, which the reference runs too."""
    program = Program([value])
    for leaf in program.leaves:
        if leaf.data is None or leaf.data.device.type != "cpu":
            return False
    try:
        (again,) = evaluate_as_recorded(program)
    except Exception:  # noqa: BLE001 - then it is judged
        return False
    return again.device.type == "cpu" and same_bits(again, observed)
