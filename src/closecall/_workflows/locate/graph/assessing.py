"""The judgement of one part. A search needs to know only that it fails, and not yet why."""

from functools import cached_property
from typing import Any

from ...._analysis.pipeline import Trial
from ...._analysis.tolerance.derive import against_the_reference
from ...._core.errors import InputError
from ...._core.tree import flatten
from ...._precision import PrecisionSpec
from ...._program.capture.isolation import Call
from ...._verdict import Tolerance, Verdict
from ...judge import obstacle, recorded
from .subgraph import Subgraph

FAULTS = ("bug", "precision-loss")
# Twice the judge's limit is clear of what it calls marginal. A culprit is diagnosed in any case.
_CLEAR_EXCESS = 2.0
# A fault that adds under a fifth to the reference's own RMS error is under 2/3 of that error.
_LIKE_ITS_OWN = 1.2


class Hearing:
    """An empty part stands for the user's whole callable."""

    def __init__(
        self,
        part: Subgraph,
        reference: Call,
        observed: Any,
        precision: PrecisionSpec,
        is_backward: bool = False,
    ) -> None:
        self.part, self.reference, self.observed = part, reference, observed
        self.is_backward = is_backward
        self.was_alone = False  # whether nothing else was in the compiled graph
        self.relative_error: float | None = None
        self._precision, self._limit_ratio = precision, 0.0
        self._is_ordinary = False
        self._trial: Trial | None = None
        try:
            call, trace = recorded(reference, set())
            self._trial = Trial(trace, precision, call.seed, call)
            if measurement := self._trial.measure(flatten(observed)):
                worst = measurement.stats[measurement.worst_output]
                self._limit_ratio, self.relative_error = worst.limit_ratio, worst.relative_error
                self._is_ordinary = measurement.passes and all(
                    stat.rms_z <= _LIKE_ITS_OWN * own.rms_z
                    for stat, own in zip(
                        measurement.stats, measurement.reference_stats, strict=True
                    )
                )
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 - one part must not end the search
            self.__dict__["verdict"] = self._undecided(error)

    @cached_property
    def verdict(self) -> Verdict:
        assert self._trial is not None
        try:
            return self._trial.verdict(flatten(self.observed))
        except Exception as error:  # noqa: BLE001 - as above
            return self._undecided(error)

    @property
    def fails(self) -> bool:
        if len(self.part) == 1:
            return self.verdict.kind in FAULTS
        if self._limit_ratio > _CLEAR_EXCESS:
            return True
        if self._is_ordinary:  # each op has had the slow search for faults inside the error bound
            return False
        # Inside the error bound, 16-bit values between ops leave the reproduction of a loss too.
        is_faint = {"finding": "small_fault"} in self.verdict.evidence.get("notes", [])
        return self.verdict.kind == "bug" if is_faint else self.verdict.kind in FAULTS

    def tolerance(self) -> Tolerance | None:
        fit = self._trial.fit if self._trial and self.verdict else None
        return against_the_reference(fit) if fit else None

    def _undecided(self, error: Exception) -> Verdict:
        return obstacle(error).verdict(str(self._precision.declared))
