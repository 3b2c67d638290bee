"""The verdict on one run of a sample: on what it raised, or on what it gave."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...._analysis.pipeline import Trial
from ...._analysis.tolerance.derive import against_the_reference
from ...._core.errors import describe
from ...._core.formats import format_of
from ...._program.capture.isolation import Call
from ...._program.capture.trace import Trace, record
from ...._program.execute import widen
from ...._triage.parsers.exceptions import read
from ...._verdict import Finding, Verdict, Where
from ...backends import CompileError
from ...judge import obstacle
from .device import BrokenInvariant, SystemUnderTest

# An error that takes this share of assert_close's tolerance will pass it on another seed.
_AT_RISK = 0.5


def raised(error: BaseException, precision: str) -> Verdict:
    """The innermost exception says most, but any of them may say that a kernel is missing."""
    chain = [error.__cause__ or error] if isinstance(error, CompileError) else [error]
    while cause := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__:
        chain.append(cause)
    if isinstance(chain[0], BrokenInvariant):
        return chain[0].finding.verdict(precision)
    messages = [read(describe(each), str(each).strip()) for each in chain]
    missing = [each for each in messages if each.detail.get("missing")]
    is_missing = bool(missing) or any(isinstance(each, NotImplementedError) for each in chain)
    message = (missing or messages)[-1]
    facts = {"headline": message.headline, "symptom": message.detail.get("symptom")}
    kind, message_id = (
        ("unsupported", "kernel_missing") if is_missing else ("error", "kernel_raised")
    )
    return Finding(kind, None, message_id, facts, firm=True).verdict(precision)


@dataclass(frozen=True)
class Referee:
    reference: Call
    under_test: SystemUnderTest

    @cached_property
    def trace(self) -> Trace:
        return record(self.reference, {self.under_test.device})

    @property
    def is_random(self) -> bool:
        return "tape" in vars(self) and self.trace.program.has("random")

    def verdict(self, results: list[Tensor]) -> Verdict:
        precision = self.under_test.precision
        try:
            trial = Trial(self.trace, precision, self.reference.seed, self.reference)
            if finding := _wrong_dtype(results, self.trace.outputs):
                return finding.verdict(str(trial.contract))
            verdict = trial.verdict({(position,): each for position, each in enumerate(results)})
            # A tolerance costs more than the verdict, and few samples need one.
            if trial.fit and not _is_close(results, self.trace.outputs):
                return replace(verdict, tolerance=against_the_reference(trial.fit))
        except Exception as error:  # noqa: BLE001 - one sample must not end the sweep
            return obstacle(error).verdict(str(precision.declared))
        return verdict


def _wrong_dtype(results: list[Tensor], expected: list[Tensor]) -> Finding | None:
    for position, (result, due) in enumerate(zip(results, expected, strict=False)):
        if result.dtype != due.dtype:
            found, wanted = (str(each.dtype).removeprefix("torch.") for each in (result, due))
            formats = format_of(result.dtype), format_of(due.dtype)
            is_loss = formats[0] and formats[1] and formats[0].eps > formats[1].eps
            kind, cause = ("precision-loss", found) if is_loss else ("bug", "dtype")
            where = Where(output=position if len(expected) > 1 else None)
            facts = {"found": found, "wanted": wanted}
            return Finding(kind, cause, "wrong_dtype", facts, True, where)
    return None


def _is_close(results: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether PyTorch's own tests would pass, with room to spare and no override."""
    for result, due in zip(results, expected, strict=True):
        rtol, atol = (_AT_RISK * x for x in torch.testing._comparison.default_tolerances(due))
        if not torch.allclose(widen(result), widen(due), rtol, atol, equal_nan=True):
            return False
    return True
