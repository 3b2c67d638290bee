"""One side's result, assessed against a program that says what it should be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..._analysis.casts import Casts, with_inputs_cast, without_losses
from ..._analysis.measure.measurement import Measurement, ResidualStats
from ..._analysis.measure.outputs import comparable
from ..._analysis.pipeline import Assessment, Policy
from ..._analysis.problem import Problem
from ..._core.finding import Finding, Where
from ..._core.formats import FORMATS, Format, coarsest
from ..._precision import PrecisionSpec
from ..._program import ops
from ..._program.capture.trace import Trace
from ..._program.ir import Program, Source, Value
from .comparison import History
from .sides import Side

_SEED = 0  # of the simulated rounding, so that a failure always gets the same verdict
# If one side's program cannot be replayed, the other's is tried.
_POLICY = Policy(raises=(Exception,))


@dataclass(frozen=True)
class SideFinding:
    """What an assessment gave, which a look at the other side may yet revise."""

    finding: Finding
    problem: Problem
    measurement: Measurement | None
    fit: Measurement | None = None  # see `Assessment.fit`

    @property
    def passes(self) -> bool:
        return self.finding.passes

    @property
    def stat(self) -> ResidualStats | None:
        return self.measurement.stats[0] if self.measurement else None

    @property
    def other_stat(self) -> ResidualStats | None:
        """The other side's result, measured against the same program."""
        return self.measurement.reference_stats[0] if self.measurement else None


@dataclass(frozen=True)
class PairContext:
    """What stays the same while both sides are assessed."""

    history: History
    precision: PrecisionSpec
    watch: Callable[[Side, SideFinding], None] = lambda side, found: None

    def assess(
        self, side: Side, other: Side, reference: Side, narrowed: Format | None = None
    ) -> SideFinding:
        """`reference` is the one of the two whose program says what the result should be.

        `narrowed` is the format in which the test ran `side`, if that is narrower than its own.
        """
        problem = self._problem(side, other, reference)
        found = _assess_casts(_in_format(problem, narrowed) if narrowed else problem, reference)
        self.watch(side, found)
        return found

    def measure(self, side: Side, reference: Side) -> Measurement | None:
        return Assessment(self._problem(side, reference, reference), _POLICY).measurement

    def reads_floats(self, side: Side) -> bool:
        return any(side.span.start < at < side.last_constant for at in self.history.float_reads)

    def _problem(self, side: Side, other: Side, reference: Side) -> Problem:
        history, program = self.history, reference.program
        decisions = [
            d for d in history.decisions if d[0].node and d[0].node.serial in reference.span
        ]
        own = comparable(other.tensor, program.outputs[0])
        outputs, reads = [other.tensor.real if own is None else own], self.reads_floats(reference)
        trace = Trace(program, [()], outputs, history.observed, decisions, reads, _SEED)
        return Problem(trace, {(): side.tensor}, self.precision)


def _with_program(problem: Problem, program: Program) -> Problem:
    return replace(problem, reference=replace(problem.trace, program=program))


def _in_format(problem: Problem, format: Format) -> Problem:
    declared = problem.precision.declared
    steps = coarsest(format, FORMATS.get(declared.intermediates))
    precision = replace(problem.precision, declared=replace(declared, intermediates=steps.name))
    narrow = _with_program(problem, with_inputs_cast(problem.trace.program, format))
    return replace(narrow, precision=precision)


def _assess_casts(problem: Problem, reference: Side) -> SideFinding:
    """A result must fit the program without the casts that the test did not ask for."""
    program = problem.trace.program
    casts, ideal = Casts.of(program, reference.against), None
    if casts.lossy:
        widened = without_losses(program, casts, reference.against)
        ideal = Assessment(_with_program(problem, widened), _POLICY)
    chosen = ideal if ideal and ideal.is_within_bound else Assessment(problem, _POLICY)
    if ideal and ideal.measurement and chosen is not ideal and chosen.is_within_bound:
        finding = _lossy_cast(casts).under(problem.contract)
        finding = replace(finding, resolution=ideal.measurement.resolution)
        return SideFinding(finding, ideal.problem, ideal.measurement)
    return SideFinding(chosen.finding, chosen.problem, chosen.measurement, chosen.fit)


def _lossy_cast(casts: Casts) -> Finding:
    node = max(casts.lossy, key=lambda each: -each.results[0].dtype.itemsize)
    name = _name(node.results[0])
    facts = {"place": "intermediate", "format": name, "from": _name(node.inputs[-1])}
    return Finding("precision-loss", name, "lossy_cast", facts, True, where_of(node.source))


def _name(value: Value) -> str:
    return str(value.dtype.to_real()).removeprefix("torch.")


def where_of(source: Source | None, **known: Any) -> Where:
    if source is None:
        return Where(**known)
    op = None if source.op in ops.CASTS else source.op
    return Where(module=source.module, op=op, file=source.file, line=source.line, **known)
