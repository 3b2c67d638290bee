"""Judge the example, search from it, and make the most of a failure."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..._core.errors import InputError, ignore_warnings
from ..._core.finding import Finding, Note
from ..._core.progress import Progress
from ..._core.tree import label
from ..._precision import PrecisionSpec
from ..._program.capture.isolation import Call, Copier, parameter_names
from ..._program.tensors import is_float, same_bits, widen
from ..judge import judge, saved
from .budget import OutOfBudget, Trials
from .calls import GRADIENT
from .evidence import STARK
from .inputs.axes import Axis, find_axes
from .inputs.example import Example
from .inputs.recipe import REDRAWN, Recipe
from .plan import Plan
from .shrink import Shrinker
from .side_effects import wrong_alias
from .trial import Harness, Trial
from .triggers import size_triggers

VARIED = ("values", "shapes", "layouts", "calls")
# Calibrated: with sizes of four a cause can still be told from its rivals, and else with sixteen. A
# size that triggers the failure may need a whole tile or two before it.
_FLOORS = (4, 16, 32, 128)


@dataclass(frozen=True)
class SearchOptions:
    vary: Collection[str] = VARIED
    trials: int | None = None
    seconds: float | None = None
    # Given the arguments and the keyword arguments, whether a task allows that input.
    allows: Callable[[tuple[Any, ...], dict[str, Any]], bool] | None = None
    # Told of each input before the kernel gets it, in case the process does not survive it.
    on_trial: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.vary, Collection) or any(each not in VARIED for each in self.vary):
            raise InputError(
                f"vary may hold only {', '.join(map(repr, VARIED))}, not {self.vary!r}"
            )
        if self.trials is not None and not (type(self.trials) is int and self.trials > 0):
            raise InputError(f"trials must be a whole number above 0, not {self.trials!r}")
        is_time = isinstance(self.seconds, int | float) and self.seconds > 0
        if self.seconds is not None and not is_time:
            raise InputError(f"seconds must be a number above 0, not {self.seconds!r}")


def verify(
    kernel: Any,
    reference: Call,
    precision: PrecisionSpec,
    options: SearchOptions,
    save: Path | None = None,
) -> Finding:
    deadline = time.monotonic() + (options.seconds or math.inf)
    names = parameter_names(reference.function) or parameter_names(kernel)
    reference = replace(reference, written=None, parameters=names)
    if options.on_trial:
        options.on_trial(str(Recipe()))
    first, assessment = judge(kernel, reference, precision)
    trace, measurement = assessment.trace, assessment.measurement
    if trace is None or measurement is None or assessment.error or first.cause == "random":
        return saved(_at_example(first, reference), assessment, kernel, save)

    def allows(call: Call) -> bool:
        return options.allows is None or options.allows(call.args, call.kwargs)

    with Progress("verifying") as progress, ignore_warnings():
        example = Example(kernel, reference, trace)
        harness = Harness(kernel, example, precision, allows)
        trials = Trials(harness, options.trials, deadline, options.on_trial, progress)
        search = _Search(trials, options, first, list(assessment.problem.observed.values()))
        finding, trial = search.run()
    finding = finding.with_facts(search=trials.facts() | {"is_complete": search.is_complete})
    if trial is None or not (trial.inputs and trial.assessment):
        return saved(_at_example(finding, reference), assessment, kernel, save)
    finding = _with_counterexample(finding, trial.inputs.call, trial.recipe)
    with example.weights.set_to(trial.inputs.weights):
        return saved(finding, trial.assessment, kernel, save)


def _at_example(finding: Finding, reference: Call) -> Finding:
    return _with_counterexample(finding, reference, Recipe()) if finding.is_fault else finding


def _with_counterexample(finding: Finding, call: Call, recipe: Recipe) -> Finding:
    tensors = call.named_tensors(call.args, call.kwargs)
    facts = {
        "shapes": {name: list(each.shape) for name, each in tensors.items()},
        "recipe": {
            "values": dict(recipe.values),
            "layouts": dict(recipe.layouts),
            "history": recipe.history,
            "dirty_memory": recipe.is_dirty,
            "seed": recipe.seed,
        },
    }
    counterexample = Copier().copy((call.args, call.kwargs))
    return replace(finding.with_facts(counterexample=facts), counterexample=counterexample)


class _Search:
    def __init__(
        self, trials: Trials, options: SearchOptions, first: Finding, results: list[Tensor]
    ) -> None:
        """`first` and `results` are the kernel's at the example."""
        self._trials, self._harness, self._example = trials, trials.harness, trials.example
        self._options, self._first, self._results = options, first, results
        self._axes: list[Axis] = []
        self._notes: list[Note] = []
        self.is_complete = False

    def run(self) -> tuple[Finding, Trial | None]:
        if self._first.cause == "race":
            return self._first, None
        self._freeze()
        if "shapes" in self._options.vary:
            self._axes = find_axes(self._example, self._trials.is_late)
        plan = Plan(self._trials, self._axes, self._options.vary, self._example.call.seed)
        found: tuple[Finding, Trial] | None = None
        with suppress(OutOfBudget):
            if alias := self._check_example():
                return alias, None
            for trial in plan:
                is_better = trial.fails and (not found or trial.starkness >= STARK)
                found = (is_better and self._confirmed(trial)) or found
                if (found and found[1].starkness >= STARK) or self._first.is_fault:
                    break
            self.is_complete = True
        if found:
            return self._explained(*found, plan.base)
        return self._first if self._first.is_fault else self._passed(), None

    def _freeze(self) -> None:
        """A tensor with a constraint that we do not know would make every input invalid."""
        example, accepts, plain = self._example, self._harness.accepts, Recipe()
        if not (self._trials.is_late() or accepts(example.redrawn(plain))):
            refused = (n for n in example.tensors if not accepts(plain.with_values({n: REDRAWN})))
            example.frozen = set(refused)

    def _check_example(self) -> Finding | None:
        """For what `judge` does not look at: aliases, and whether there is a backward pass."""
        example, harness = self._example, self._harness
        if any(each.requires_grad for each in example.call.tensors) and not self._first.is_fault:
            harness.has_backward = True
            if (trial := self._trials.run(Recipe())).status == "declined":
                harness.has_backward = False
                self._notes.append(Note("no_backward", {"error": trial.reason}))
        if "calls" in self._options.vary and (due := example.launch(example.call)):
            with suppress(InputError), example.call.launching("actual", harness.kernel) as launch:
                if alias := wrong_alias(launch(), due, example.unread):
                    return self._first if self._first.is_fault else _instead(self._first, alias)
        return None

    def _confirmed(self, trial: Trial) -> tuple[Finding, Trial] | None:
        """The diagnosis may yet find that the input is ill-posed, or the algorithm just another."""
        if (finding := self._harness.diagnosis(trial)).is_fault:
            return finding, trial
        if finding.kind == "undecided":
            self._trials.doubts.setdefault("undecided_trial", trial.recipe)
        return None

    def _explained(self, finding: Finding, failure: Trial, base: Recipe) -> tuple[Finding, Trial]:
        self._trials.stage, recipe = "shrinking", failure.recipe
        if recipe.history:
            state = Finding("bug", "state", "other_call", {"history": recipe.history}, True)
            return _instead(finding, state), failure
        if self._is_stored(failure):
            return _instead(finding, Finding("bug", "state", "stored_result", {}, True)), failure
        trigger: dict[str, Any] = {}
        shrinker = Shrinker(self._trials, self._axes, failure)
        try:
            if not self._trials.run(recipe).fails:
                return finding.with_note("not_again", casts_doubt=True), failure
            if (plain := self._trials.run(base) if recipe != base else None) and plain.fails:
                return _instead(finding, Finding("bug", "state", "spoilt", {}, True)), failure
            shrinker.drop_changes(base)
            finding, failure = self._confirmed(least := shrinker.best) or (finding, failure)
            trigger = self._trigger(least.recipe)
            is_ignored = plain and _gives_the_same(least, _outputs(plain))
            trigger["sizes"] = list(size_triggers(self._trials, self._axes, least.recipe, base))
            named = {rule["axis"] for rule in trigger["sizes"]}
            for is_named in (False, True):
                axes = [axis for axis in self._axes if (str(axis) in named) == is_named]
                for floor in _FLOORS[: 2 + 2 * is_named]:
                    if (small := shrinker.smaller(axes, floor, is_named)) is shrinker.best:
                        break
                    found = self._confirmed(small)
                    if found and (is_ignored or _shows_the_same(found[0], finding)):
                        (finding, failure), shrinker.best = found, small
                        break
            if is_ignored and not str(finding.where.output).startswith(GRADIENT):
                facts = {"names": list(least.recipe.values)}
                finding = _instead(finding, Finding("bug", "unread", "ignores", facts, True))
        except OutOfBudget:
            finding = finding.with_note("not_shrunk")
        if (
            failure.side_effect
            and self._harness.has_backward
            and not self._first.has_note("stray_write")
        ):
            finding = finding.with_note("with_backward")
        return finding.with_facts(trigger=trigger) if trigger else finding, failure

    def _is_stored(self, trial: Trial) -> bool:
        """Whether it gave the example's result, although every argument has other values."""
        is_all_new = not self._example.tensors.keys() - trial.recipe.values
        return is_all_new and _gives_the_same(trial, self._results)

    def _trigger(self, recipe: Recipe) -> dict[str, Any]:
        values = self._example.values
        is_flat = {name for name in recipe.values if getattr(values.get(name), "is_constant", 0)}
        modes = {
            name: "not constant" if mode == REDRAWN and name in is_flat else mode
            for name, mode in recipe.values.items()
        }
        weights = [name for name in recipe.values if name in self._example.weights.pairs]
        layouts = dict(recipe.layouts)
        return {"values": modes, "layouts": layouts, "dirty": recipe.is_dirty, "weights": weights}

    def _passed(self) -> Finding:
        first, trials = self._first, self._trials
        notes = [*self._notes, *trials.notes()]
        # A device's error may stick, and every later call then raises.
        is_doubted = first.passes and trials.statuses["declined"]
        if is_doubted and not trials.run_anyway(Recipe()).was_judged:
            return first.overruled_by(Finding("undecided", None, "stopped_working"))
        if unpaired := self._example.weights.unpaired:
            notes.append(Note("unpaired_weights", {"names": unpaired}))
        if not first.passes:
            return first
        is_cut = not self.is_complete and self._options.trials is None
        doubts = [note for note in notes if note.message_id != "drops_nan"]
        is_broad = all(
            trials.judged[each] for each in self._options.vary if each != "shapes" or self._axes
        )
        is_firm = first.firm and is_broad and not doubts and not is_cut
        facts = {"has_backward": self._harness.has_backward}
        verified = first.overruled_by(Finding("rounding", first.cause, "verified", facts, is_firm))
        return replace(
            verified, notes=(*doubts, *first.notes, *(n for n in notes if n not in doubts))
        )


def _outputs(trial: Trial) -> list[Tensor]:
    observed = trial.assessment.problem.observed if trial.assessment else {}
    return [x for path, x in observed.items() if not str(label(path)).startswith(GRADIENT)]


def _gives_the_same(trial: Trial, others: list[Tensor]) -> bool:
    """As on other values. A constant may be the same for other reasons, such as an overflow."""
    outputs, modes = _outputs(trial), set(trial.recipe.values.values())
    is_same = len(outputs) == len(others) and all(map(same_bits, outputs, others))
    is_varied = any(len(widen(each).abs().unique()) > 1 for each in outputs if is_float(each))
    return modes == {REDRAWN} and not trial.side_effect and is_same and is_varied


def _instead(finding: Finding, other: Finding) -> Finding:
    return replace(finding.overruled_by(other), notes=()).at(
        output=other.where.output or finding.where.output
    )


def _shows_the_same(small: Finding, large: Finding) -> bool:
    is_named = large.firm and large.cause is not None
    is_same = (small.cause, small.firm) == (large.cause, large.firm)
    return small.kind == large.kind and (is_same or not is_named)
