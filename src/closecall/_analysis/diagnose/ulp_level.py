"""Errors of about an ulp, which have explanations of their own."""

import torch

from ..._verdict import Finding
from ..error_model.noise import finite, round_to
from .failure import FailedOutput

# A right kernel lands on the truncated side of a value about half the time, so that 95% of
# 32 values or more is no accident.
_TRUNCATED_SHARE, _MIN_VALUES = 0.95, 32
# Another algebraic form rounds a few more times, at the size of the result's larger elements.
_RMS_EPS, _MAX_EPS = 3.0, 8.0
_SMALL_SHARE = 0.75  # "larger" is the top quarter of the sizes


def truncated_store(failure: FailedOutput) -> Finding | None:
    format, exact = failure.bound.format, failure.bound.exact
    if format is None or exact.is_complex():
        return None
    cut = round_to(exact, format, toward_zero=True)
    is_telling = (cut != round_to(exact, format)) & exact.isfinite()
    is_cut = failure.actual.double() == cut
    if is_telling.sum() < _MIN_VALUES or is_cut.double().mean() < _TRUNCATED_SHARE:
        return None
    if is_cut[is_telling].double().mean() < _TRUNCATED_SHARE:
        return None
    return Finding("precision-loss", format.name, "truncated_store", {"format": format.name}, True)


def other_algebra(failure: FailedOutput) -> Finding | None:
    """Right in the norm, and wrong only in the digits of small elements."""
    format = failure.bound.format
    if format is None or failure.relative_error > _RMS_EPS * format.eps:
        return None
    error, size = failure.bound.error(failure.actual).abs(), finite(failure.bound.exact).abs()
    is_wrong = failure.z.abs().reshape(size.shape) > failure.bound.limit
    is_small = size <= torch.quantile(failure.bound.thinned(size), _SMALL_SHARE)
    is_confined = is_wrong.any() and not (is_wrong & ~is_small).any()
    if not is_confined or error.max() > _MAX_EPS * format.eps * size.max():
        return None
    return Finding("precision-loss", "unstable-algorithm", "other_algebra")
