"""From a failing trial to a finding: its cause, what triggers it, and its smallest input."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.finding import Finding
from ..._core.tree import label
from ..._program.tensors import is_float, same_bits, widen
from .budget import OutOfBudget, Trials
from .calls import GRADIENT
from .evidence import STARK
from .inputs.axes import Axis
from .inputs.recipe import REDRAWN, Recipe
from .shrink import Shrinker
from .trial import Trial
from .triggers import size_triggers

# Calibrated: with sizes of four a cause can still be told from its rivals, and else with sixteen. A
# size that triggers the failure may need a whole tile or two before it.
_FLOORS = (4, 16, 32, 128)


class Counterexample(NamedTuple):
    finding: Finding
    trial: Trial


def confirmed(trials: Trials, trial: Trial) -> Counterexample | None:
    """The diagnosis may yet find that the input is ill-posed, or the algorithm just another."""
    finding = trials.harness.diagnosis(trial)
    # In enough inputs, any formula that cancels meets a result so near zero as to show it.
    if finding.kind == "precision-loss" and trial.starkness < STARK and not finding.firm:
        trials.doubts.setdefault("faint_trial", trial.recipe)
        return None
    if finding.kind == "undecided":
        trials.doubts.setdefault("undecided_trial", trial.recipe)
    return Counterexample(finding, trial) if finding.is_fault else None


def instead(finding: Finding, other: Finding) -> Finding:
    output = other.where.output or finding.where.output
    return replace(finding.overruled_by(other), notes=()).at(output=output)


class Explanation:
    """`best` is a counterexample wherever the budget runs out."""

    def __init__(self, trials: Trials, axes: list[Axis], found: Counterexample) -> None:
        self._trials, self._example, self._axes, self.best = trials, trials.example, axes, found
        self._trigger: dict[str, Any] = {}

    def find(self, base: Recipe, was_right: bool, at_example: list[Tensor]) -> Counterexample:
        """The search started from `base`. `was_right` says whether the kernel passed there."""
        self._trials.stage = "shrinking"
        finding, trial = self.best
        is_all_new = self._example.tensors.keys() <= trial.recipe.values.keys()
        try:
            if trial.recipe.history and was_right:
                return self._of_state("other_call", history=trial.recipe.history)
            if is_all_new and _gives_the_same(trial, at_example):
                return self._of_state("stored_result")
            if not self._trials.run(trial.recipe).fails:
                return Counterexample(finding.with_note("not_again", casts_doubt=True), trial)
            plain = self._trials.run(base) if was_right else None
            if plain and plain.fails:
                return self._of_state("spoilt")
            finding = self._shrunk(base, plain)
        except OutOfBudget:
            finding = self.best.finding.with_note("not_shrunk")
        facts = {"trigger": self._trigger} if self._trigger else {}
        return Counterexample(finding.with_facts(**facts), self.best.trial)

    def _of_state(self, message_id: str, **facts: Any) -> Counterexample:
        state = Finding("bug", "state", message_id, facts, firm=True)
        return Counterexample(instead(self.best.finding, state), self.best.trial)

    def _shrunk(self, base: Recipe, plain: Trial | None) -> Finding:
        shrinker = Shrinker(self._trials, self._axes, self.best.trial)
        shrinker.drop_changes(base)
        self.best = confirmed(self._trials, least := shrinker.best) or self.best
        self._trigger = self._changes(least.recipe)
        if least.starkness >= STARK:  # a slight failure comes and goes with the values
            self._trigger["sizes"] = [*size_triggers(self._trials, self._axes, least.recipe, base)]
        finding = self.best.finding
        is_gradient = str(finding.where.output).startswith(GRADIENT)
        is_ignored = (
            plain is not None and not is_gradient and _gives_the_same(least, _outputs(plain))
        )
        # What is read from the wrong place may be NaN, but that is no cause to keep.
        is_symptom = finding.cause == "non-finite" and bool(least.recipe.layouts)
        self._reduce(shrinker, keeps_cause=not (is_ignored or is_symptom))
        if not is_ignored:
            return self.best.finding
        names = {"names": list(least.recipe.values)}
        # At the example's own shape, it may have been read once and kept.
        own = self._example.tensors.keys() & least.recipe.values.keys()
        is_sure = own <= self.best.trial.recipe.shapes.keys()
        return instead(self.best.finding, Finding("bug", "unread", "ignores", names, is_sure))

    def _reduce(self, shrinker: Shrinker, keeps_cause: bool) -> None:
        named = {rule["axis"] for rule in self._trigger.get("sizes", ())}
        for is_named in (False, True):
            axes = [axis for axis in self._axes if (str(axis) in named) == is_named]
            for floor in _FLOORS if is_named else _FLOORS[:2]:
                if (small := shrinker.smaller(axes, floor, is_named)) is shrinker.best:
                    break
                found = confirmed(self._trials, small)
                if found and (not keeps_cause or _is_same(found.finding, self.best.finding)):
                    self.best, shrinker.best = found, small
                    break

    def _changes(self, recipe: Recipe) -> dict[str, Any]:
        values = self._example.values
        is_flat = {name for name in recipe.values if getattr(values.get(name), "is_constant", 0)}
        modes = {
            name: "not constant" if mode == REDRAWN and name in is_flat else mode
            for name, mode in recipe.values.items()
        }
        weights = [name for name in recipe.values if name in self._example.weights.twins]
        layouts = dict(recipe.layouts)
        return {"values": modes, "layouts": layouts, "dirty": recipe.is_dirty, "weights": weights}


def _outputs(trial: Trial) -> list[Tensor]:
    observed = trial.assessment.problem.observed if trial.assessment else {}
    return [x for path, x in observed.items() if not str(label(path)).startswith(GRADIENT)]


def _gives_the_same(trial: Trial, others: list[Tensor]) -> bool:
    """As on other values. A constant may be the same for other reasons, such as an overflow."""
    outputs, modes = _outputs(trial), set(trial.recipe.values.values())
    is_same = len(outputs) == len(others) and all(map(same_bits, outputs, others))
    is_varied = any(len(widen(each).abs().unique()) > 1 for each in outputs if is_float(each))
    return modes == {REDRAWN} and not trial.side_effect and is_same and is_varied


def _is_same(small: Finding, large: Finding) -> bool:
    is_named = large.firm and large.cause is not None
    is_same = (small.cause, small.firm) == (large.cause, large.firm)
    return small.kind == large.kind and (is_same or not is_named)
