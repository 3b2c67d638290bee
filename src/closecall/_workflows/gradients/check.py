"""Check one derivative at one point. The plainer a fault, the earlier it is looked for."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..._arrays.compare.marks import bounds
from ..._core.formats import FLOAT64
from ..._precision import Precision
from ..._verdict import Finding, Where
from .culprit import Culprit, bisect, index_in
from .directional import BLUNT_RESOLUTION, Survey
from .draws import Draws
from .invariants import bad_manners
from .orders import Level
from .probes import Probe
from .repeats import Repeats
from .space import Space, part_of
from .strategy import Inquiry

# A derivative whose rounding is this share of it is a zero, left over from cancellation.
_PURE_NOISE = 0.05
# Far enough from a kink for sharp differences, and for the coarsest formats to tell.
_NUDGE, _NUDGE_EPS = 2.0**-10, 8
# Kinks in one output can cancel in part, so a claim must lie this far outside their gap.
_WILD_EXCESS = 8.0


@dataclass(frozen=True)
class Outcome:
    finding: Finding
    resolution: float | None = None
    nondet_tol: float | None = None
    has_kink: bool = False


@dataclass(frozen=True)
class Check:
    level: Level
    x: Tensor
    contract: Precision
    draws: Draws
    is_nudged: bool = False

    def outcome(self) -> Outcome:
        level = self.level
        repeats = Repeats(level, self.x, self.draws)
        if not (level.inputs.size and level.outputs.size):
            if repeats.derivative.any():
                where = _place(level.derivatives, repeats.derivative != 0)
                facts = {"input": where.output} if level.is_reverse else {}
                return Outcome(Finding("bug", None, "gradient_of_nothing", facts, True, where))
            return Outcome(Finding("rounding", None, "nothing_to_differentiate", firm=True))
        if found := repeats.random_values() or repeats.race():
            return Outcome(found)
        is_stray = ~repeats.derivative.isfinite()
        if repeats.values.isnan().any() or (repeats.values.isinf().any() and is_stray.any()):
            where = _place(level.outputs, ~repeats.values.isfinite())
            return Outcome(Finding("ill-posed", "non-finite", "not_finite_here", {}, True, where))
        if not self.is_nudged and (found := bad_manners(repeats)):
            return Outcome(found)
        outcome = self._conclude(Inquiry(level, self.x, self.contract, self.draws), is_stray)
        return replace(outcome, nondet_tol=repeats.nondet_tol)

    def _conclude(self, inquiry: Inquiry, is_stray: Tensor) -> Outcome:
        survey, fault = inquiry.survey, inquiry.fault
        if fault and fault.kind == "bug":
            return Outcome(fault)
        if is_stray.any() and (stray := self._stray(survey, is_stray)).kind == "bug":
            return Outcome(stray)
        is_singular = survey.kinked or survey.is_at_edge
        if is_singular and not self.is_nudged and (found := self._at_singularity(inquiry)):
            return Outcome(found)
        if is_stray.any():
            return Outcome(stray)
        if survey.mismatch:
            return Outcome(Culprit(survey.prober, survey.mismatch).finding())
        resolution = self._resolution(inquiry)
        format = survey.prober.value_format
        is_blunt = format.is_half if resolution is None else resolution > BLUNT_RESOLUTION
        if fault is None and is_blunt:
            return Outcome(Finding("undecided", None, "blunt_differences"), resolution)
        is_firm = format is FLOAT64 or not (resolution is None or format.is_half)
        facts = {"replayed": survey.prober.value_format != inquiry.own, "zero": resolution is None}
        passed = Finding("rounding", None, "right_gradient", facts, is_firm)
        return Outcome(fault or passed, resolution, has_kink=bool(survey.kinked))

    def _resolution(self, inquiry: Inquiry) -> float | None:
        shares = inquiry.survey.resolutions()
        for span, share in list(shares.items()):
            noise = inquiry.seed_noise.within(span) if self.level.is_reverse else inquiry.seed_noise
            if share > _PURE_NOISE and noise.share > _PURE_NOISE:
                del shares[span]
        return max(shares.values(), default=None)

    def _stray(self, survey: Survey, is_stray: Tensor) -> Finding:
        space = self.level.derivatives
        where = _place(space, is_stray)
        facts: dict[str, object] = {"format": space.format.name}
        if self.level.is_reverse:  # only this input's own slope can excuse it
            at = int(is_stray.nonzero()[0])
            span, facts["input"] = range(at, at + 1), where.output
            probes = [survey.prober.probe(span, survey.prober.direction(span, True))]
        else:
            probes = survey.probes
        steepest = max(
            float((p.slope.value.abs() + p.slope.error).sum() / p.direction.abs().max())
            for p in probes
        )
        is_rough = any((p.slope.is_kinked | p.slope.is_steep).any() for p in probes)
        if is_rough or not steepest < space.format.largest / 2:
            return Finding("ill-posed", "non-finite", "too_steep", facts, True, where)
        return Finding("bug", "non-finite", "stray_gradient", facts, True, where)

    def _at_singularity(self, inquiry: Inquiry) -> Finding | None:
        """A kink excuses only itself. None if there are kinks everywhere, which are then noise."""
        survey, prober, whole = inquiry.survey, inquiry.survey.prober, range(len(self.x))
        step = max(_NUDGE, _NUDGE_EPS * self.level.inputs.format.eps)
        signs = self.draws.signs(len(whole))
        signs = signs.abs() if survey.is_at_edge else signs
        nearby = self.level.inputs.rounded(self.x + step * prober.direction(whole, True, signs))
        there = replace(self, x=nearby, is_nudged=True).outcome()
        if there.finding.kind in ("bug", "precision-loss"):
            return replace(there.finding, facts=there.finding.facts | {"nudged": step})
        if survey.is_at_edge or survey.kinked is None:
            return Finding("ill-posed", "non-finite", "edge_of_function", firm=True)
        if there.has_kink:
            return None
        probe = survey.kinked
        weights = self.draws.signed(self.level.outputs.size) * probe.slope.is_kinked
        if prober.read(probe.direction, probe.slope, weights).excess > _WILD_EXCESS:
            return Finding("bug", "tie", "beyond_both_sides")
        # Tied values stay tied when all move together, so that direction has no kink.
        together = prober.probe(whole, self.level.inputs.rounded(_alike(prober.scale(False))))
        if together.worst.excess > 1 and not together.slope.is_kinked.any():
            reading = together.worst
            facts = {"analytic": reading.analytic, "numerical": reading.numerical}
            return Finding("bug", "tie", "no_subgradient", facts)
        return self._kink(survey, survey.kinked, nearby, there.finding.kind == "rounding", step)

    def _kink(
        self, survey: Survey, probe: Probe, nearby: Tensor, passes_there: bool, step: float
    ) -> Finding:
        def has_kink(span: range) -> bool:
            _, found = survey.prober.slope_within(probe, span)
            return bool(found.is_kinked.any())

        at = bisect(probe.span, lambda left, right: left if has_kink(left) else right)
        slot, span = self.level.inputs.owner(at)
        index = index_in(slot, at - span.start)
        value, other = (
            slot.shaped(part_of(x, span))[tuple(index)].item() for x in (self.x, nearby)
        )
        facts = {"input": slot.name, "index": index, "value": value, "nearby": other}
        where = Where(output=slot.name, ranges=tuple((each, each) for each in index) or None)
        facts |= {"step": step, "passes_nearby": passes_there}
        return Finding("ill-posed", "kink", "kink", facts, True, where)


def _alike(scale: Tensor) -> Tensor:
    return (scale > 0) * scale[scale > 0].min()


def _place(space: Space, mask: Tensor) -> Where:
    slot, span = space.owner(int(mask.nonzero()[0]))
    elements = part_of(mask, span).reshape(-1, slot.parts).any(1).reshape(slot.shape)
    return Where(output=slot.name, ranges=bounds(elements.numpy()))
