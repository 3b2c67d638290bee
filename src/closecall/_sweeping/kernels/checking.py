"""One sample: its verdict; and if it fails, whether the CPU does too, and at which primitive."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..._verdict import Verdict
from ..._wording import sweeping
from ..plan import SampleId
from . import formulas, samples
from .backward import Backward, as_tuple
from .device import UnderTest
from .primitives import Primitives
from .samples import Sample
from .verdicts import Referee, raised

_FAULTS = ("bug", "precision-loss")
_REFUSALS = ("error", "unsupported")
# One fault, met in another order of summing, changes its size by less than this.
_SAME_SIZE = 3.0


class LeftOut(Exception):
    """The sample has no answer to judge by. The message says why."""


@dataclass(frozen=True)
class Check:
    under_test: UnderTest
    tell: Callable[..., None]
    step: Callable[[str], None]

    def run(self, which: SampleId) -> bool:
        """Whether the device can still be used."""
        self.step("reference")
        sample = samples.make(which)
        self.tell(arguments=str(sample))
        try:
            backward, referee, primitives = self._prepare(which, sample)
            verdict = self._verdict(sample, backward, referee, self.under_test)
        except LeftOut as reason:
            self.tell(left_out=str(reason))
            return self.under_test.is_sound()
        self.tell(verdict=verdict.to_dict())
        if verdict:
            return True
        if not self.under_test.is_plain_cpu and verdict.kind not in _REFUSALS:
            on_cpu = self._verdict(sample, backward, referee, self.under_test.on_plain_cpu)
            self.tell(shared=_is_same(verdict, on_cpu))
        if verdict.kind in (*_FAULTS, *_REFUSALS) and self.under_test.is_sound():
            self.tell(suspects=self._suspects(primitives, verdict))
        return self.under_test.is_sound()

    def _prepare(
        self, which: SampleId, sample: Sample
    ) -> tuple[Backward | None, Referee, Primitives]:
        if samples.is_uninitialised(which.op, sample):
            raise LeftOut(sweeping.UNINITIALISED)
        if which.backward and self.under_test.is_ahead_of_time:
            raise LeftOut(sweeping.NO_BACKWARD)
        reference, backward = sample.call(), None
        try:
            if which.backward:
                if not (backward := Backward.of(reference)).incoming:
                    raise LeftOut(sweeping.NO_GRADIENT)
                reference = backward.reference(reference)
            primitives = Primitives(reference)
        except LeftOut:
            raise
        except Exception as error:
            raise LeftOut(sweeping.CPU_RAISES) from error
        if not (outputs := as_tuple(primitives.outputs)):
            raise LeftOut(sweeping.NO_OUTPUT)
        # A pass with nothing in it clears no primitive.
        is_empty = not any(each.numel() for each in outputs)
        self.tell(primitives=[] if is_empty else primitives.names)
        return backward, Referee(reference, self.under_test), primitives

    def _verdict(
        self, sample: Sample, backward: Backward | None, referee: Referee, under_test: UnderTest
    ) -> Verdict:
        self.step("kernel")
        try:
            results = under_test.run(sample, backward)
        except Exception as error:
            if backward and not under_test.has_backward:
                raise LeftOut(sweeping.NO_BACKWARD) from error
            return raised(error, str(under_test.request.declared))
        self.step("judge")
        verdict = referee.verdict(results)
        if not verdict and referee.is_random and not under_test.draws_as_the_cpu:
            raise LeftOut(sweeping.RANDOM)
        return formulas.checked(verdict, sample, backward, under_test) if backward else verdict

    def _suspects(self, primitives: Primitives, verdict: Verdict) -> list[str]:
        """The primitives that fail alone too, on the inputs that they had in the sample."""
        if len(primitives.names) == 1:
            return primitives.names
        alike = _FAULTS if verdict.kind in _FAULTS else (verdict.kind,)
        found = []
        for views in (False, True):
            for name, call in primitives.calls(views):
                with suppress(LeftOut):
                    referee = Referee(call.call(), self.under_test)
                    if self._verdict(call, None, referee, self.under_test).kind in alike:
                        found.append(name)
            if found:
                break
        return sorted(found)


def _is_same(verdict: Verdict, on_cpu: Verdict) -> bool:
    if (verdict.kind, verdict.cause) != (on_cpu.kind, on_cpu.cause):
        return False
    own, other = (each.evidence.get("relative_error") or 0.0 for each in (verdict, on_cpu))
    return not own > _SAME_SIZE * other
