"""A verdict on a comparison: both sides against the exact result, wherever that can be had."""

import sys
from dataclasses import replace

from ..._arrays.compare.pair import compare
from ..._core.errors import InputError, TraceError
from ..._precision import PrecisionSpec
from ..._verdict import Verdict, Where
from .comparison import Comparison
from .rulings import both_not_finite, with_note


def judge_comparison(comparison: Comparison, precision: PrecisionSpec) -> Verdict:
    reason = None
    verdict = None
    if "torch" in sys.modules and any(each.value for each in comparison.operands):
        from .recorded import judge_recorded

        try:
            verdict = judge_recorded(comparison, precision)
        except TraceError as error:
            reason = f"{error.op or 'a step'} cannot be replayed"
    if verdict is None:
        verdict = with_note(_as_arrays(comparison, precision), "arrays_only", reason=reason)
    if comparison.output is None:
        return verdict
    return replace(verdict, where=replace(verdict.where or Where(), output=comparison.output))


def _as_arrays(comparison: Comparison, precision: PrecisionSpec) -> Verdict:
    import numpy as np

    from ..._arrays.convert import to_numpy

    arrays = [to_numpy(each.data, "a compared value") for each in comparison.operands]
    try:
        actual, expected = np.broadcast_arrays(*arrays)
    except ValueError as error:
        raise InputError("the compared shapes do not broadcast") from error
    verdict = compare(actual, expected, precision=precision.settle(comparison.history.observed))
    if verdict and not comparison.equal_nan and (actual != actual).any():
        return both_not_finite(verdict)
    return verdict
