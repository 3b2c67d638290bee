"""Measure one result against a program, chunk by chunk, and keep only what a verdict needs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from torch import Tensor

from ..._arrays.compare.difference import Difference
from ..._arrays.compare.excerpt import Gatherer
from ..._arrays.sides import Window
from ..._core.formats import format_of
from ..._program.chunks import Chunk, chunks
from ..._program.ir import Program
from . import sampling
from .bottlenecks import without_bottlenecks
from .bound import Gauge, Score, element_limit
from .pieces import gatherer_for, joined, piece_of
from .profile import Sampler
from .sampling import Reading, Terms

# A fault of three times the RMS noise fails the RMS test in any output of some size.
_SEEN_SIGMAS = 3.0
# Diagnosing every element takes about 160 bytes each. A larger output is given an excerpt.
_MAX_WHOLE = 2**20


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
    # Of the chunks that failed, by chunk and output, where the output is small enough.
    _kept: dict[tuple[int, int], Gauge] = field(default_factory=dict)
    # For each larger one, what has been gathered, and from which chunk on.
    _gatherers: dict[int, tuple[Gatherer, int]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, program: Program, actual: list[Tensor], own: list[Tensor] | None, terms: Terms
    ) -> "Examination":
        samplers = [Sampler(value.shape) for value in program.outputs]
        tallies, own_tallies = [Tally() for _ in actual], [Tally() for _ in actual]
        self = cls(program, actual, own, terms, samplers, tallies, own_tallies)
        for number, chunk in enumerate(chunks(self._to_cut)):
            reading = sampling.read(chunk.program, chunk.take(actual), terms, not self.passes)
            self._add(chunk, reading, chunk.take(own) if own else None)
            for index in range(len(actual)):
                self._keep(number, chunk, reading, index)
        return self

    def _keep(self, number: int, chunk: Chunk, reading: Reading, index: int) -> None:
        actual, gauge = self.actual[index], reading.gauges[index]
        is_cut = gauge.exact.numel() < actual.numel()
        # The free signs of singular vectors show only in whole rows and columns.
        if not is_cut or actual.numel() <= _MAX_WHOLE or self._has_free_signs:
            if reading.excess > 1:
                self._kept[number, index] = gauge
        elif index in self.worst:
            if index not in self._gatherers:
                own = self.own[index] if self.own else None
                self._gatherers[index] = gatherer_for(actual, own), number
            window = chunk.windows[index]
            self._gatherers[index][0].add(window, piece_of(actual[window], gauge))

    @cached_property
    def _has_free_signs(self) -> bool:
        return any(node.recorded for node in self.program.nodes)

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
            self.samplers[index].add(gauge.envelope, chunk.windows[index])

    @property
    def passes(self) -> bool:
        return not self.worst

    @property
    def needed_scouts(self) -> bool:
        """Whether a result lay beyond the plain lanes, in a program where ties can tip."""
        return self.can_jump and self.lanes > sampling.FIRST_LANES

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
        """One output beside its envelope: all of it, or an `Excerpt` if it is large and fails."""
        if index not in self._gatherers:
            return self.whole_difference(index)
        gatherer, first = self._gatherers[index]
        for piece in itertools.islice(self.pieces(index), first):
            gatherer.add(*piece)
        self._gatherers[index] = gatherer, 0
        return gatherer.excerpt(partial(self.pieces, index))

    def whole_difference(self, index: int) -> Difference:
        return joined(self.pieces(index), self.program.outputs[index].shape)

    def pieces(self, index: int) -> Iterator[tuple[Window, Difference]]:
        """The difference of one output in each chunk. Those not kept are worked out again."""
        worst, worst_gauge = self.worst.get(index, (None, None))
        for number, chunk in enumerate(chunks(self._to_cut)):
            actual, window = chunk.take(self.actual), chunk.windows[index]
            is_worst = worst and worst.windows[index] == window
            gauge = worst_gauge if is_worst else self._kept.get((number, index))
            if gauge is None:
                reading = sampling.read(chunk.program, actual, self.terms, has_failed=True)
                gauge = reading.gauges[index]
            yield window, piece_of(actual[index], gauge)
