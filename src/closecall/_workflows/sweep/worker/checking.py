"""One sample: its verdict; and if it fails, at which primitive, and whether the CPU does too."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from ...._messages import sweep
from ...._output.results.grouping import severity
from ...._verdict import Verdict
from ..plan import SampleId
from . import formulas, samples
from .backward import Backward, as_tuple
from .device import SystemUnderTest
from .primitives import Primitives, reproduces
from .samples import OpSample
from .verdicts import Referee, raised

_FAULTS = ("bug", "precision-loss")
_REFUSALS = ("error", "unsupported")
# One fault, met in another order of summing, changes its size by less than this.
_SAME_SIZE = 3.0


class LeftOut(Exception):
    """The sample has no answer to judge by. The message says why."""


@dataclass(frozen=True)
class PreparedSample:
    sample: OpSample
    backward: Backward | None
    referee: Referee
    primitives: Primitives

    @classmethod
    def of(
        cls, sample: OpSample, is_backward: bool, under_test: SystemUnderTest
    ) -> "PreparedSample":
        """Runs it on the CPU."""
        reference = sample.call()
        try:
            backward = Backward.of(reference) if is_backward else None
            if backward and backward.incoming:
                reference = backward.reference(reference)
            primitives = Primitives(reference)
        except Exception as error:
            raise LeftOut(sweep.CPU_RAISES) from error
        if backward and not backward.incoming:
            raise LeftOut(sweep.NO_GRADIENT)
        if not as_tuple(primitives.outputs):
            raise LeftOut(sweep.NO_OUTPUT)
        return cls(sample, backward, Referee(reference, under_test), primitives)


@dataclass(frozen=True)
class SampleCheck:
    under_test: SystemUnderTest
    tell: Callable[..., None]
    step: Callable[[str], None]

    def run(self, which: SampleId) -> bool:
        """Whether the device can still be used."""
        try:
            self.step("reference")
            self._check(self._prepare(which))
        except LeftOut as reason:
            self.tell(left_out=str(reason))
        return self.under_test.is_sound()

    def _prepare(self, which: SampleId) -> PreparedSample:
        sample = samples.make(which)
        self.tell(arguments=str(sample))
        if samples.is_uninitialised(which.op, sample):
            raise LeftOut(sweep.UNINITIALISED)
        if which.backward and self.under_test.is_ahead_of_time:
            raise LeftOut(sweep.NO_BACKWARD)
        case = PreparedSample.of(sample, which.backward, self.under_test)
        # A pass with nothing in it clears no primitive.
        is_empty = not any(each.numel() for each in as_tuple(case.primitives.outputs))
        self.tell(primitives=[] if is_empty else case.primitives.names)
        return case

    def _check(self, case: PreparedSample) -> None:
        verdict, results = self._judged(case, self.under_test)
        self.tell(verdict=verdict.to_dict())
        if verdict or not self.under_test.is_sound():
            return
        if not self.under_test.is_plain_cpu and results:
            on_cpu, _ = self._judged(case, self.under_test.on_plain_cpu)
            self.tell(shared=_is_same(verdict, on_cpu))
        alone = self._failing_alone(case, verdict.kind)
        self.tell(suspects=sorted(alone))
        causes = {(each.kind, each.cause) for each in alone.values()}
        is_other = bool(results and causes) and (verdict.kind, verdict.cause) not in causes
        if is_other and (plainer := self._explaining(case, alone, results)) is not None:
            self.tell(verdict=(verdict := plainer).to_dict())
        if (verdict.kind, verdict.cause) == ("ill-posed", "random"):
            raise LeftOut(sweep.RANDOM)

    def _judged(
        self, case: PreparedSample, under_test: SystemUnderTest
    ) -> tuple[Verdict, list[Tensor]]:
        self.step("kernel")
        try:
            results = under_test.run(case.sample, case.backward, case.primitives.written)
        except Exception as error:
            verdict = raised(error, str(under_test.precision.declared))
            if case.backward and under_test.backend and under_test.lacks_backward:
                raise LeftOut(sweep.NO_BACKWARD) from error
            return verdict, []
        self.step("judge")
        verdict = case.referee.verdict(results)
        is_by_chance = not verdict and case.referee.is_random and not _is_gross(verdict)
        if is_by_chance and not under_test.draws_as_the_cpu:
            raise LeftOut(sweep.RANDOM)
        if case.backward:
            verdict = formulas.checked(verdict, case.sample, case.backward, under_test)
        return verdict, results

    def _failing_alone(self, case: PreparedSample, kind: str) -> dict[str, Verdict]:
        """Each primitive is run by itself, on the inputs that it had in the sample."""
        alike = (kind,) if kind in _REFUSALS else _FAULTS
        primitives = case.primitives.found.items()
        rounds = [
            [(name, each.sample, False) for name, each in primitives if each.is_view == views]
            for views in (False, True)
        ]
        if case.backward:  # a back end may have a backward of its own for an op
            moving = (item for item in primitives if any(item[1].variables))
            rounds.append([(f"{name}'s backward", x.with_gradients, True) for name, x in moving])
        for calls in rounds:
            found = {}
            for name, sample, is_backward in calls:
                with suppress(LeftOut):
                    self.step("reference")
                    alone = PreparedSample.of(sample, is_backward, self.under_test)
                    if (verdict := self._judged(alone, self.under_test)[0]).kind in alike:
                        found[name] = verdict
            if found:
                return found
        return {}

    def _explaining(
        self, case: PreparedSample, alone: dict[str, Verdict], results: list[Tensor]
    ) -> Verdict | None:
        """Later steps can make a small loss look like anything. The primitive shows it plainly."""
        self.step("kernel")
        if not reproduces(case.referee.reference, set(alone), self.under_test, results):
            return None
        name, worst = min(alone.items(), key=lambda item: severity(item[1].kind))
        note = {"finding": "seen_in_primitive", "op": name}
        return replace(worst, evidence=worst.evidence | {"notes": [note]})


def _is_gross(verdict: Verdict) -> bool:
    """Wrong whatever the random numbers were."""
    is_form = verdict.cause == "shape" or verdict.evidence.get("finding") == "wrong_dtype"
    return is_form or (verdict.kind, verdict.cause) == ("bug", "non-finite")


def _is_same(verdict: Verdict, on_cpu: Verdict) -> bool:
    if (verdict.kind, verdict.cause) != (on_cpu.kind, on_cpu.cause):
        return False
    own, other = (each.evidence.get("relative_error") or 0.0 for each in (verdict, on_cpu))
    return not own > _SAME_SIZE * other
