"""Find the sharpest sound way to probe a function, and any precision that it loses."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ..._core.errors import InputError, TraceError
from ..._core.finding import Finding
from ..._core.formats import FLOAT32, FLOAT64, FORMATS, Format, coarsest, finest, operand_cut
from ..._core.thresholds import MAX_RESIDUAL
from ..._precision import Precision
from ..._program.tensors import finite, norm
from . import exact_replay
from .differences import NoiseTable, measure_noise, narrower_format, span_for, staircase
from .exact_replay import ExactReplay
from .orders import DerivativeOrder
from .probes import DirectionalProbes, Prober
from .space import RandomDirections, ShapeChanged
from .stairs import stair_heights

# Calibrated: an analytic derivative is within a rounding or two, at four sigma. Beyond that its
# noise is measured. A replayed one can be off only by a constant that was rounded.
_NATIVE_EPS, _REPLAYED_EPS = 2.0, 0.5
# Calibrated: a replay stands for the function if it explains the change over a step this long.
_TEST_STEP = 2.0**-5
# Calibrated: saturated steps keep one rounding error over any short span, which no table sees. This
# is a hundredth of what a typical float32 constant is off by.
_LOCKED_IN = 2e-10
# Calibrated: one doubled step may climb a few stairs, each some ulp of the terms that cancelled.
_STAIR_EPS = 100.0


class ProbeStrategy:
    """`probing` is the one to go by, and `fault` what was found on the way to it."""

    def __init__(
        self, order: DerivativeOrder, x: Tensor, contract: Precision, directions: RandomDirections
    ) -> None:
        self.order, self.x, self.contract, self.directions = order, x, contract, directions
        self.own = _allowed_format(order, contract)
        self._declared = FORMATS.get(contract.intermediates, FLOAT64)
        self.fault: Finding | None = None
        self._are_values_judged = False
        native = Prober(
            order,
            x,
            directions,
            order.value,
            self.own,
            order.derivative,
            _NATIVE_EPS * self.own.eps,
        )
        self.probing = DirectionalProbes.of(self._replayed(native))
        if not self._are_values_judged:
            self._look_for_steps_in_values()
        if self.probing.mismatch or self.probing.kinked:
            self._look_for_stairs()
        self._look_at_rounding_of_analytic()
        if self.probing.mismatch:
            self._look_for_noise_in_analytic()

    @cached_property
    def seed_noise(self) -> NoiseTable:
        """A derivative is linear in its seed, so whatever is not linear there is rounding."""
        start, change = (self._ragged_seed() for _ in range(2))
        return measure_noise(lambda step: self.order.derivative(self.x, start + step * change), 0.5)

    def _ragged_seed(self) -> Tensor:
        seed = self.directions.ragged(self.order.seeds.size)
        return seed * self._is_finite if self.order.is_reverse else seed

    @cached_property
    def _is_finite(self) -> Tensor:
        return self.order.value(self.x).isfinite()

    def _replayed(self, native: Prober) -> Prober:
        """Float64 needs no replay to be sharp, unless it is not float64 inside."""
        values = self._judged("values", exact_replay.of_values(self.order, self.x, self.contract))
        self._are_values_judged = values is not None
        if values is None or (self.own is FLOAT64 and not self.fault):
            return native
        if not _follows(values, native):
            self._are_values_judged = self.fault is not None
            return native
        prober = replace(native, values=values, value_format=FLOAT64)
        if self._recorded_analytic is not None:
            stored = self.order.inputs.format, self.order.outputs.format
            error = _REPLAYED_EPS * coarsest(self._declared, self._lost, *stored).eps
            return replace(
                prober,
                analytic_derivative=self._recorded_analytic,
                analytic_error=error,
                is_analytic_replayed=True,
            )
        return replace(prober, analytic_error=_NATIVE_EPS * self._noisiest.eps)

    @cached_property
    def _recorded_analytic(self) -> ExactReplay | None:
        seed = self._ragged_seed()
        recording = exact_replay.of_derivative(self.order, self.x, seed, self.contract)
        return self._judged("claims", recording)

    def _judged(self, side: str, recording: ExactReplay | None) -> ExactReplay | None:
        if recording is None:
            return None
        try:
            fault = recording.fault()
        except TraceError:
            return None
        self._found(side, fault)
        return recording

    def _found(self, side: str, fault: Finding | None) -> None:
        if fault and (not self.fault or (fault.kind == "bug" and self.fault.kind != "bug")):
            self.fault = fault.with_facts(side=side)

    @property
    def _noisiest(self) -> Format:
        return coarsest(self.own, self._lost)

    @property
    def _lost(self) -> Format | None:
        return FORMATS.get(self.fault.cause or "") if self.fault else None

    def _look_for_steps_in_values(self) -> None:
        first = self.probing
        is_noisy = any(probe.noise.exceeds(self.own) for probe in first.probes)
        if not (first.mismatch or first.kinked or is_noisy or self.own.is_half):
            return
        whole = first.prober.direction(range(len(self.x)), is_relative=False)
        if (steps := staircase(first.prober.path(whole), self.own)) is None:
            return
        error = _NATIVE_EPS * steps[0].eps
        second = DirectionalProbes.of(
            replace(first.prober, value_format=steps[0], analytic_error=error)
        )
        if first.mismatch or not second.mismatch:  # else the steps are the function's own
            self.probing = second
            self._found("values", _noise_of(*steps))

    def _look_at_rounding_of_analytic(self) -> None:
        for span in filter(None, self.order.derivatives.spans):
            noise = self.seed_noise.within(span)
            if format := narrower_format(noise, self._noisiest):
                self._suspect_analytic(_noise_of(format, noise))
                return

    def _look_for_noise_in_analytic(self) -> None:
        prober, probe = self.probing.prober, self.probing.mismatch
        assert probe is not None
        seed = probe.worst.weights if self.order.is_reverse else probe.direction
        direction = prober.direction(range(len(self.x)), is_relative=True)

        def path(step: float) -> Tensor:
            with suppress(InputError, ShapeChanged, TraceError):
                return prober.analytic_derivative(self.x + step * direction, seed)
            return seed.new_full((self.order.derivatives.size,), math.nan)

        if prober.analytic_error < _LOCKED_IN:
            self.probing = DirectionalProbes.of(replace(prober, analytic_error=_LOCKED_IN))
        if self.probing.mismatch and (steps := staircase(path, self._noisiest)):
            self._suspect_analytic(_noise_of(*steps))
        if self.probing.mismatch:
            format = FLOAT64 if prober.is_analytic_replayed else self._noisiest
            sigma = finite(measure_noise(path, span_for(format)).sigma)
            self.probing = DirectionalProbes.of(replace(self.probing.prober, analytic_sigma=sigma))
        if self.probing.mismatch and self._noisiest is FLOAT64:  # a float32 constant has no noise
            looser = DirectionalProbes.of(replace(self.probing.prober, analytic_error=FLOAT32.eps))
            if not looser.mismatch:
                self.probing, facts = looser, {"format": FLOAT32.name}
                self._found("claims", Finding("precision-loss", "float32", "few_digits", facts))

    def _look_for_stairs(self) -> None:
        """Only a jump as small as the rounding of an ordinary term is taken for rounding."""
        prober = self.probing.prober
        terms = self.order.outputs.typical(prober.centre).clamp_min(1.0)
        terms = terms.clamp_min(float(finite(self.x).abs().max()))
        highest = _STAIR_EPS * finest(prober.value_format, FLOAT32).eps * terms
        path = prober.path(prober.direction(range(len(self.x)), is_relative=False))
        if (heights := stair_heights(path, prober.value_format, highest)) is not None:
            self.probing = DirectionalProbes.of(replace(prober, least_sigma=heights))

    def _suspect_analytic(self, suspicion: Finding) -> None:
        """Cancellation makes noise too. Where the judge can see the ops, it has the last word."""
        if self._recorded_analytic is None:
            self._found("claims", suspicion)
        error = _NATIVE_EPS * self._noisiest.eps
        if self.probing.mismatch and error > self.probing.prober.analytic_error:
            self.probing = DirectionalProbes.of(replace(self.probing.prober, analytic_error=error))


def _allowed_format(order: DerivativeOrder, contract: Precision) -> Format:
    own = coarsest(order.inputs.format, order.outputs.format)
    cuts = (operand_cut(name, own) for name in (contract.matmul_operands, contract.conv_operands))
    names = (contract.accumulator, contract.intermediates)
    return coarsest(own, *cuts, *(FORMATS.get(name or "") for name in names))


def _follows(replay: ExactReplay, native: Prober) -> bool:
    """A trace may hold as a constant what depends on the inputs: a draw, or a kernel's result."""
    direction = native.direction(range(len(native.x)), is_relative=True)
    moved = native.order.inputs.rounded(native.x + _TEST_STEP * direction) - native.x
    change = native.path(finite(moved))(1) - native.centre
    exact = replace(native, values=replay)
    replayed = exact.path(finite(moved))(1) - exact.centre
    noise = _NATIVE_EPS * native.value_format.eps * norm(native.centre)
    noise += _NATIVE_EPS * norm(native.centre - exact.centre)  # more, where terms cancel
    return norm(finite(change - replayed)) <= MAX_RESIDUAL * norm(finite(change)) + noise


def _noise_of(format: Format, noise: NoiseTable) -> Finding:
    facts = {"format": format.name, "noise": noise.share, "on_grid": noise.grid == format}
    return Finding("precision-loss", format.name, "narrow_noise", facts, noise.grid == format)
