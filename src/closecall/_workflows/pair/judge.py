"""A verdict on a comparison: both sides against the exact result, wherever that can be had."""

import sys

from ..._core.errors import InputError, TraceError
from ..._core.finding import Finding
from ..._precision import PrecisionSpec
from .comparison import BOTH_NOT_FINITE, Comparison


def judge_comparison(comparison: Comparison, precision: PrecisionSpec) -> Finding:
    reason = None
    finding = None
    if "torch" in sys.modules and any(each.value for each in comparison.operands):
        from .recorded import judge_recorded

        try:
            finding = judge_recorded(comparison, precision)
        except TraceError as error:
            reason = f"{error.op or 'a step'} cannot be replayed"
    if finding is None:
        finding = _as_arrays(comparison, precision).with_note("arrays_only", reason=reason)
    if comparison.output is None:
        return finding
    return finding.at(output=comparison.output)


def in_its_metric(finding: Finding, comparison: Comparison) -> Finding:
    """With what the test's own metric should demand, and what it cannot see."""
    if comparison.metric is None:
        return finding
    is_noise = finding.passes and finding.message_id not in ("near_tie", "printed_digits")
    facts = comparison.metric.facts(is_noise, finding.tolerance)
    facts["operands"] = comparison.texts
    if "bound" in facts:
        bound = facts["bound"]
        facts["suggested"] = f"{facts['text']} {bound['demand']} {bound['limit']:.15g}"
    return finding.with_facts(metric=facts)


def _as_arrays(comparison: Comparison, precision: PrecisionSpec) -> Finding:
    import numpy as np

    from ..._arrays.convert import to_numpy
    from ..compare import compare, with_origin

    arrays = [to_numpy(each.data, "a compared value") for each in comparison.operands]
    try:
        actual, expected = np.broadcast_arrays(*arrays)
    except ValueError as error:
        raise InputError("the compared shapes do not broadcast") from error
    finding = compare(actual, expected, precision.settle(comparison.history.observed))
    finding = with_origin(finding, *(each.data for each in comparison.operands))
    if finding.passes and not comparison.equal_nan and (actual != actual).any():
        return finding.overruled_by(BOTH_NOT_FINITE)
    return finding
