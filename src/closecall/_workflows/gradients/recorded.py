"""Where a function or its derivative can be recorded: its exact replay, and the judge's view."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..._analysis import validity
from ..._analysis.diagnose.causes import diagnose
from ..._analysis.diagnose.failure import place, torch_dtype
from ..._analysis.error_model.rules import is_primitive
from ..._analysis.measure.measurement import Examination
from ..._analysis.measure.sampling import Terms
from ..._arrays.compare import location
from ..._core.errors import CannotFollow, InputError
from ..._core.formats import FLOAT64, Format, coarsest, format_of
from ..._precision import Precision
from ..._program.capture.isolation import Call
from ..._program.capture.trace import Tape, record
from ..._program.execute import evaluate, widen
from ..._program.ir import Node, Program, Value
from ..._program.lower import lower, rewrite
from ..._program.settings import replaying
from ..._verdict import Finding
from .orders import Level
from .space import Space

# The judge's envelope is a model. In float64 an error under 2e-12 bears on no gradient check,
# and in narrower formats an error of a few eps with no cause is not worth an alarm.
_HARMLESS_EPS = {FLOAT64: 1e4}
_UNEXPLAINED_EPS = 16
# A narrowing cast accounts for errors of up to this many of its own eps.
_CAST_EPS = 256


@dataclass
class Recording:
    tape: Tape
    arguments: Space
    results: Space
    declared: Format  # in which the contract lets any step be stored

    def __post_init__(self) -> None:
        self.casts: list[Node] = []
        self._allowed = {value: format_of(value.dtype) or FLOAT64 for value in self.tape.inputs}
        ends = _narrowest_outputs(self.tape.program)
        originals = iter(self.tape.program.nodes)
        widened = rewrite(self.tape.program, lambda node: self._widen(node, ends[next(originals)]))
        with replaying():
            self.program = lower(widened, is_primitive)

    def _widen(self, node: Node, end: Format) -> None:
        """A step that is narrower than both its variables and its outputs is a loss."""
        sources = [self._allowed[value] for value in node.inputs if value in self._allowed]
        if not sources:
            return
        self._allowed.update(dict.fromkeys(node.results, coarsest(*sources)))
        allowed = coarsest(self.declared, end, *sources)
        for value in node.results:
            if (format := format_of(value.dtype)) and format.eps > allowed.eps:
                if node.name in ("_to_copy", "copy"):
                    self.casts.append(replace(node, outputs=[replace(value)]))
                dtype = torch_dtype(allowed)
                value.dtype = dtype.to_complex() if value.dtype.is_complex else dtype

    @cached_property
    def _constants(self) -> dict[Value, Tensor]:
        return {leaf: widen(leaf.data) for leaf in self.program.leaves if leaf.data is not None}

    def __call__(self, *vectors: Tensor) -> Tensor:
        given = dict(zip(self.tape.inputs, self.arguments.wide(torch.cat(vectors)), strict=True))
        with replaying():
            return self.results.pack(evaluate(self.program, given=self._constants | given))

    def fault(self, contract: Precision, seed: int) -> Finding | None:
        """What the judge finds in the recorded run. Raises CannotFollow if it cannot say."""
        outputs = self.tape.outputs
        with replaying():
            formats = [format_of(value.dtype) for value in self.program.outputs]
            terms = Terms.of(self.program, contract, formats, seed)
            examination = Examination.of(self.program, outputs, None, terms)
        index = examination.worst_output
        error, own = examination.tallies[index].relative_error, self.results.slots[index].format
        if examination.passes or error < _HARMLESS_EPS.get(own, 0) * own.eps:
            return None
        if not validity.is_faithful(self.tape, self.program, index):
            raise CannotFollow("the recorded ops do not reproduce it")
        with replaying():
            difference = examination.difference(index)
            finding = self._cast(error) or diagnose(examination, index, difference)
        is_vague = finding.kind == "bug" and not finding.firm
        if finding.kind not in ("bug", "precision-loss") or finding.cause == "non-finite":
            return None
        if is_vague and error < _UNEXPLAINED_EPS * own.eps:
            return None
        where = replace(finding.where, output=self.results.slots[index].name)
        return replace(finding, facts=finding.facts | location.figures(difference), where=where)

    def _cast(self, error: float) -> Finding | None:
        formats = {node: format_of(node.results[0].dtype) or FLOAT64 for node in self.casts}
        format = coarsest(FLOAT64, *formats.values())
        if not formats or error > _CAST_EPS * format.eps:
            return None
        where = place([next(node for node in self.casts if formats[node] == format)])
        facts = {"place": "intermediate", "format": format.name}
        return Finding("precision-loss", format.name, "narrowing_cast", facts, True, where)


def _narrowest_outputs(program: Program) -> dict[Node, Format]:
    """For each node, the coarsest format among the outputs that depend on it."""
    ends = {value: format_of(value.dtype) or FLOAT64 for value in program.outputs}
    found = {}
    for node in reversed(program.nodes):
        found[node] = coarsest(FLOAT64, *map(ends.get, node.results))
        ends.update({value: coarsest(found[node], ends.get(value)) for value in node.inputs})
    return found


def of_values(level: Level, x: Tensor, declared: Format) -> Recording | None:
    return _record(level, level.function, level.variables(x), level.inputs, level.outputs, declared)


def of_derivative(level: Level, x: Tensor, seed: Tensor, declared: Format) -> Recording | None:
    count = len(level.inputs.slots)

    def derivative(*tensors: Tensor) -> list[Tensor]:
        return level.differentiate(tensors[:count], [s.clone() for s in tensors[count:]])[1]

    tensors = [*level.variables(x), *level.seeds.native(seed)]
    arguments = Space([*level.inputs.slots, *level.seeds.slots])
    return _record(level, derivative, tensors, arguments, level.derivatives, declared)


def _record(
    level: Level,
    function: Callable[..., list[Tensor]],
    tensors: list[Tensor],
    arguments: Space,
    results: Space,
    declared: Format,
) -> Recording | None:
    if level.uses_transforms:
        return None
    try:
        with torch.enable_grad():
            tape = record(Call(function, tuple(tensors), {}, 0), set())
        if tape.reads_floats or tape.program.has("opaque"):
            return None
        return Recording(tape, arguments, results, declared)
    except (InputError, CannotFollow):
        return None
