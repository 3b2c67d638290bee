"""One side's result, heard against a program that says what it should be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..._analysis.casts import Casts, with_inputs_cast, without_losses
from ..._analysis.measure.measurement import Examination, Tally
from ..._analysis.measure.outputs import comparable
from ..._analysis.pipeline import Trial
from ..._core.formats import FORMATS, Format, coarsest
from ..._precision import Request
from ..._program.capture.trace import Tape
from ..._program.ir import Program, Source, Value
from ..._verdict import Finding, Verdict, Where
from .comparison import History
from .sides import Side

SEED = 0  # of the simulated rounding, so that a failure always gets the same verdict


@dataclass(frozen=True)
class Hearing:
    verdict: Verdict
    examination: Examination | None
    fit: Examination | None  # see `Trial.fit`
    trial: Trial

    @property
    def tally(self) -> Tally | None:
        return self.examination.tallies[0] if self.examination else None

    @property
    def other_tally(self) -> Tally | None:
        """The other side's result, measured against the same program."""
        return self.examination.own_tallies[0] if self.examination else None


@dataclass(frozen=True)
class Court:
    """What stays the same while both sides are heard."""

    history: History
    request: Request
    watch: Callable[[Side, Hearing], None] | None = None  # is given each hearing

    def hear(self, side: Side, other: Side, home: Side) -> Hearing:
        """`home` is the one of the two whose program says what the result should be."""
        hearing = self._hear(side.tensor, other.tensor, home.program, home, self.request)
        return self._watched(side, hearing)

    def hear_narrowed(self, side: Side, home: Side, format: Format) -> Hearing:
        """The test has run `side` in a narrower dtype than `home`."""
        declared = self.request.declared
        steps = coarsest(format, FORMATS.get(declared.intermediates))
        request = replace(self.request, declared=replace(declared, intermediates=steps.name))
        program = with_inputs_cast(home.program, format)
        return self._watched(side, self._hear(side.tensor, home.tensor, program, home, request))

    def measure(self, side: Side, home: Side) -> Examination | None:
        """A hearing's figures, with no diagnosis."""
        trial = self._trial(home.program, home.tensor, home, self.request)
        _passes(trial, side.tensor)
        return trial.examination

    def reads_floats(self, side: Side) -> bool:
        return any(side.span.start < at < side.last_constant for at in self.history.float_reads)

    def _watched(self, side: Side, hearing: Hearing) -> Hearing:
        if self.watch:
            self.watch(side, hearing)
        return hearing

    def _hear(
        self, tensor: Tensor, other: Tensor, program: Program, home: Side, request: Request
    ) -> Hearing:
        trial, casts = self._trial(program, other, home, request), Casts.of(program, home.against)
        if casts.lossy:
            ideal = self._trial(without_losses(program, casts, home.against), other, home, request)
            if _passes(ideal, tensor):
                trial = ideal
            elif ideal.examination and _passes(trial, tensor):
                return Hearing(_lossy_cast(casts, ideal), ideal.examination, None, ideal)
        return Hearing(trial.verdict({(): tensor}), trial.examination, trial.fit, trial)

    def _trial(self, program: Program, other: Tensor, home: Side, request: Request) -> Trial:
        decisions = [each for each in self.history.decisions if each[0].node.serial in home.span]  # type: ignore[union-attr]
        own = comparable(other, program.outputs[0])
        tape = Tape(
            program,
            paths=[()],
            outputs=[other.real if own is None else own],
            observed=self.history.observed,
            decisions=decisions,
            reads_floats=self.reads_floats(home),
            inputs=[],
        )
        return Trial(tape, request, SEED)


def _passes(trial: Trial, tensor: Tensor) -> bool:
    if (actual := comparable(tensor, trial.tape.program.outputs[0])) is None:
        return False
    trial.examination = trial.examine([actual])
    return trial.examination.passes


def _lossy_cast(casts: Casts, ideal: Trial) -> Verdict:
    assert ideal.examination is not None
    node = max(casts.lossy, key=lambda each: -each.results[0].dtype.itemsize)
    name = _name(node.results[0])
    facts = {"place": "intermediate", "format": name, "from": _name(node.inputs[-1])}
    finding = Finding("precision-loss", name, "lossy_cast", facts, True, where_of(node.source))
    return finding.verdict(str(ideal.contract), {"notes": []}, ideal.examination.resolution)


def _name(value: Value) -> str:
    return str(value.dtype.to_real()).removeprefix("torch.")


def where_of(source: Source | None, **known: Any) -> Where:
    if source is None:
        return Where(**known)
    op = None if source.op in ("_to_copy", "copy") else source.op
    return Where(module=source.module, op=op, file=source.file, line=source.line, **known)
