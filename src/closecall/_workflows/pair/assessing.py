"""One side's result, heard against a program that says what it should be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..._analysis.casts import Casts, with_inputs_cast, without_losses
from ..._analysis.measure.measurement import Measurement, ResidualStats
from ..._analysis.measure.outputs import comparable
from ..._analysis.pipeline import Trial
from ..._core.formats import FORMATS, Format, coarsest
from ..._precision import PrecisionSpec
from ..._program.capture.trace import Trace
from ..._program.ir import Program, Source, Value
from ..._verdict import Finding, Verdict, Where
from .comparison import History
from .sides import Side

SEED = 0  # of the simulated rounding, so that a failure always gets the same verdict


@dataclass(frozen=True)
class Hearing:
    verdict: Verdict
    measurement: Measurement | None
    fit: Measurement | None  # see `Trial.fit`
    trial: Trial

    @property
    def stat(self) -> ResidualStats | None:
        return self.measurement.stats[0] if self.measurement else None

    @property
    def other_stat(self) -> ResidualStats | None:
        """The other side's result, measured against the same program."""
        return self.measurement.reference_stats[0] if self.measurement else None


@dataclass(frozen=True)
class PairContext:
    """What stays the same while both sides are heard."""

    history: History
    precision: PrecisionSpec
    watch: Callable[[Side, Hearing], None] | None = None  # is given each hearing

    def hear(self, side: Side, other: Side, reference_side: Side) -> Hearing:
        """`home` is the one of the two whose program says what the result should be."""
        hearing = self._hear(
            side.tensor, other.tensor, reference_side.program, reference_side, self.precision
        )
        return self._watched(side, hearing)

    def hear_narrowed(self, side: Side, reference_side: Side, format: Format) -> Hearing:
        """The test has run `side` in a narrower dtype than `home`."""
        declared = self.precision.declared
        steps = coarsest(format, FORMATS.get(declared.intermediates))
        precision = replace(self.precision, declared=replace(declared, intermediates=steps.name))
        program = with_inputs_cast(reference_side.program, format)
        return self._watched(
            side,
            self._hear(side.tensor, reference_side.tensor, program, reference_side, precision),
        )

    def measure(self, side: Side, reference_side: Side) -> Measurement | None:
        """A hearing's figures, with no diagnosis."""
        trial = self._trial(
            reference_side.program, reference_side.tensor, reference_side, self.precision
        )
        _passes(trial, side.tensor)
        return trial.measurement

    def reads_floats(self, side: Side) -> bool:
        return any(side.span.start < at < side.last_constant for at in self.history.float_reads)

    def _watched(self, side: Side, hearing: Hearing) -> Hearing:
        if self.watch:
            self.watch(side, hearing)
        return hearing

    def _hear(
        self,
        tensor: Tensor,
        other: Tensor,
        program: Program,
        reference_side: Side,
        precision: PrecisionSpec,
    ) -> Hearing:
        trial, casts = (
            self._trial(program, other, reference_side, precision),
            Casts.of(program, reference_side.against),
        )
        if casts.lossy:
            ideal = self._trial(
                without_losses(program, casts, reference_side.against),
                other,
                reference_side,
                precision,
            )
            if _passes(ideal, tensor):
                trial = ideal
            elif ideal.measurement and _passes(trial, tensor):
                return Hearing(_lossy_cast(casts, ideal), ideal.measurement, None, ideal)
        return Hearing(trial.verdict({(): tensor}), trial.measurement, trial.fit, trial)

    def _trial(
        self, program: Program, other: Tensor, reference_side: Side, precision: PrecisionSpec
    ) -> Trial:
        made = self.history.decisions
        decisions = [d for d in made if d[0].node and d[0].node.serial in reference_side.span]
        own = comparable(other, program.outputs[0])
        trace = Trace(
            program,
            paths=[()],
            outputs=[other.real if own is None else own],
            observed=self.history.observed,
            decisions=decisions,
            reads_floats=self.reads_floats(reference_side),
            inputs=[],
        )
        return Trial(trace, precision, SEED)


def _passes(trial: Trial, tensor: Tensor) -> bool:
    if (actual := comparable(tensor, trial.trace.program.outputs[0])) is None:
        return False
    trial.measurement = trial.examine([actual])
    return trial.measurement.passes


def _lossy_cast(casts: Casts, ideal: Trial) -> Verdict:
    assert ideal.measurement is not None
    node = max(casts.lossy, key=lambda each: -each.results[0].dtype.itemsize)
    name = _name(node.results[0])
    facts = {"place": "intermediate", "format": name, "from": _name(node.inputs[-1])}
    finding = Finding("precision-loss", name, "lossy_cast", facts, True, where_of(node.source))
    return finding.verdict(str(ideal.contract), {"notes": []}, ideal.measurement.resolution)


def _name(value: Value) -> str:
    return str(value.dtype.to_real()).removeprefix("torch.")


def where_of(source: Source | None, **known: Any) -> Where:
    if source is None:
        return Where(**known)
    op = None if source.op in ("_to_copy", "copy") else source.op
    return Where(module=source.module, op=op, file=source.file, line=source.line, **known)
