"""Measure one result against a program, chunk by chunk, and keep only what a verdict needs."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from .._formats import format_of
from .._patterns.difference import Difference
from .._rounding import stages
from .._rounding.bottlenecks import without_bottlenecks
from .._rounding.gauge import Gauge, Score, element_limit
from .._rounding.stages import Reading, Terms
from .._tape.execute import widen
from .._tape.program import Program
from .._tape.split import Chunk, chunks
from .._tolerances.profile import Sampler

# A fault of three times the RMS noise fails the RMS test in any output of some size.
_SEEN_SIGMAS = 3.0


@dataclass
class Tally:
    """The scores of one output, over its chunks."""

    excess: float = 0.0
    count: int = 0
    squared_z: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0
    signal: float = 0.0
    excused: int = 0
    freedom: float = 0.0  # how many of the errors are independent

    def add(self, gauge: Gauge, score: Score) -> None:
        self.excess = max(self.excess, score.excess)
        self.count += gauge.exact.numel()
        self.squared_z += score.rms_z**2 * gauge.exact.numel()
        self.squared_error += score.squared_error
        self.squared_norm += gauge.squared_norm
        if gauge.format is None:
            self.signal = math.inf
        elif gauge.envelope.is_rounded:
            self.signal += gauge.signal
        elif gauge.squared_norm:  # a copy: any fault shows that moves it to the next number
            self.signal += gauge.exact.numel() * (_SEEN_SIGMAS / gauge.format.unit) ** 2
        self.excused += score.excused
        self.freedom += gauge.freedom

    @property
    def rms_z(self) -> float:
        return math.sqrt(self.squared_z / max(self.count, 1))

    @property
    def relative_error(self) -> float:
        if not self.squared_norm:
            return math.inf if self.squared_error else 0.0
        return math.sqrt(self.squared_error / self.squared_norm)

    @property
    def resolution(self) -> float | None:
        """None if the exact result is all zeros, of which no fault is a share."""
        if not self.signal:
            return None
        sigmas = _SEEN_SIGMAS if self.count >= 16 else element_limit(self.count)
        return sigmas * math.sqrt(self.count / self.signal)


@dataclass
class Examination:
    program: Program
    actual: list[Tensor]
    own: list[Tensor] | None  # what the reference itself gave
    terms: Terms
    samplers: list[Sampler]
    tallies: list[Tally]
    own_tallies: list[Tally]
    lanes: int = 0
    can_jump: bool = False
    # For each output, the chunk in which it is worst, once that has failed.
    worst: dict[int, tuple[Chunk, Gauge]] = field(default_factory=dict)
    _failed: dict[int, Reading] = field(default_factory=dict)

    @classmethod
    def of(
        cls, program: Program, actual: list[Tensor], own: list[Tensor] | None, terms: Terms
    ) -> "Examination":
        samplers = [Sampler(value.size) for value in program.outputs]
        tallies, own_tallies = [Tally() for _ in actual], [Tally() for _ in actual]
        self = cls(program, actual, own, terms, samplers, tallies, own_tallies)
        for number, chunk in enumerate(chunks(self._to_cut)):
            reading = stages.read(chunk.program, chunk.take(actual), terms, bool(self._failed))
            if reading.excess > 1:
                self._failed[number] = reading
            self._add(chunk, reading, chunk.take(own) if own else None)
        return self

    @cached_property
    def _to_cut(self) -> Program:
        return without_bottlenecks(self.program, self.terms)

    def _add(self, chunk: Chunk, reading: Reading, own: list[Tensor] | None) -> None:
        self.lanes = max(self.lanes, reading.lanes)
        for index, (gauge, score) in enumerate(zip(reading.gauges, reading.scores, strict=True)):
            if score.excess > max(1, self.tallies[index].excess):
                self.worst[index] = chunk, gauge
            self.tallies[index].add(gauge, score)
            self.can_jump |= gauge.envelope.can_jump
            if own:
                self.own_tallies[index].add(gauge, gauge.score(own[index]))
            self.samplers[index].add(gauge.envelope)

    @property
    def passes(self) -> bool:
        return not self.worst

    @property
    def needed_scouts(self) -> bool:
        """Whether a result lay beyond the plain lanes, in a program where ties can tip."""
        return self.can_jump and self.lanes > stages.FIRST_LANES

    @property
    def worst_output(self) -> int:
        return max(range(len(self.tallies)), key=lambda index: self.tallies[index].excess)

    @property
    def resolution(self) -> float | None:
        """Of the bluntest output. Whole numbers count for nothing, since any fault there shows."""
        return max((t.resolution for t in self.tallies if t.resolution is not None), default=None)

    @property
    def has_room_for_narrow_steps(self) -> bool:
        formats = (format_of(value.dtype) for value in self.program.leaves)
        is_allowed = self.terms.contract.intermediates == "narrow"
        return is_allowed and any(each and each.is_half for each in formats)

    @cached_property
    def strict(self) -> "Examination":
        """The same, with every step held in float32 at least."""
        contract = replace(self.terms.contract, intermediates="wide")
        terms = replace(self.terms, contract=contract)
        return Examination.of(self.program, self.actual, self.own, terms)

    def difference(self, index: int) -> Difference:
        """One whole output beside its envelope. Chunks that passed are worked out again."""
        actual, format = self.actual[index], self.terms.formats[index]
        if format is not None:
            actual = widen(actual)
        elif actual.is_floating_point():
            actual = actual.double()
        exact, sigma = torch.empty_like(actual), torch.empty(actual.shape, dtype=torch.float64)
        for number, chunk in enumerate(chunks(self._to_cut)):
            reading = self._failed.get(number) or stages.read(
                chunk.program, chunk.take(self.actual), self.terms, has_failed=True
            )
            gauge, window = reading.gauges[index], chunk.windows[index]
            is_right = gauge.error(actual[window]) == 0  # such as an overflow that was due
            exact[window] = torch.where(is_right, actual[window], gauge.exact.to(actual.dtype))
            sigma[window] = gauge.sigma * (math.sqrt(2) if actual.is_complex() else 1)
        limit = element_limit(self.terms.total)
        return Difference(actual.numpy(), exact.numpy(), sigma.numpy(), limit, format)
