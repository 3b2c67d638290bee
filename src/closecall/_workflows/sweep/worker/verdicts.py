"""The finding on one run of a sample: on what it raised, or on what it gave."""

import torch
from torch import Tensor

from ...._analysis.pipeline import Assessment, Policy
from ...._analysis.problem import Outputs, Problem
from ...._core.errors import describe
from ...._core.finding import Finding
from ...._program import compat
from ...._program.capture.isolation import Call
from ...._program.tensors import widen
from ...._triage.parsers.exceptions import read
from ...backends import CompileError
from .device import BrokenInvariant, SystemUnderTest

# An error that takes this share of assert_close's tolerance will pass it on another seed.
_AT_RISK = 0.5
_POLICY = Policy(checks_dtypes=True)


def of_exception(error: BaseException) -> Finding:
    """The innermost exception says most, but any of them may say that a kernel is missing."""
    chain = [error.__cause__ or error] if isinstance(error, CompileError) else [error]
    while cause := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__:
        chain.append(cause)
    if isinstance(chain[0], BrokenInvariant):
        return chain[0].finding
    messages = [read(describe(each), str(each).strip()) for each in chain]
    missing = [each for each in messages if each.detail.get("missing")]
    is_missing = bool(missing) or any(isinstance(each, NotImplementedError) for each in chain)
    message = (missing or messages)[-1]
    facts = {"headline": message.headline, "symptom": message.detail.get("symptom")}
    kind, message_id = (
        ("unsupported", "kernel_missing") if is_missing else ("error", "kernel_raised")
    )
    return Finding(kind, None, message_id, facts, firm=True)


def of_results(
    reference: Call, results: list[Tensor], under_test: SystemUnderTest
) -> tuple[Finding, bool]:
    """Also says whether the reference draws random numbers."""
    observed: Outputs = {(position,): each for position, each in enumerate(results)}
    problem = Problem(reference, observed, under_test.precision, {under_test.device})
    assessment = Assessment(problem, _POLICY)
    trace = assessment.trace
    # Few samples need a tolerance.
    needs_one = trace and assessment.fit and not _is_close(results, trace.outputs)
    finding = assessment.with_tolerance() if needs_one else assessment.finding
    return finding, trace is not None and trace.program.has("random")


def _is_close(results: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether PyTorch's own tests would pass, with room to spare and no override."""
    for result, due in zip(results, expected, strict=True):
        rtol, atol = (_AT_RISK * x for x in compat.comparisons().default_tolerances(due))
        if not torch.allclose(widen(result), widen(due), rtol, atol, equal_nan=True):
            return False
    return True
