"""Expected values that were typed in from a printed tensor, and so have only a few digits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._arrays.compare.masks import bounds
from ..._arrays.convert import Array
from ..._arrays.numerics import is_same, rms, widen
from ..._core.finding import Finding, Tolerance, Where
from ..._core.formats import FLOAT64, coarsest, format_of, round_up

# Calibrated: typed values with fewer significant digits than this are round numbers, and meant
# exactly. So are those that are multiples of the next.
_MIN_DIGITS, _ROUND_FRACTION = 3, 2.0**-8
# Derived: a wrong result matches this many digits, over all the values, once in a million.
_INFORMATIVE_DIGITS = 6
# Calibrated: in eps: how far the run whose values were printed may have been from this one.
_OWN_ROUNDINGS = 4
# Derived: two runs differ by sqrt(2) sigma, and no element of a typed list lies at 5 times that.
_SIGMAS = 7
_STALE = ("mismatched", "total", "worst", "relative_error", "rms_z")


@dataclass(frozen=True)
class _Printing:
    digits: int
    is_scientific: bool  # whether those are significant digits, or decimals
    step: Array  # the worth of each value's last digit


def beside_typed_values(
    finding: Finding, typed: Array, result: Array, side: str, sigma: Array | None = None
) -> Finding:
    """`finding` has held `typed` to all the digits of its dtype. `sigma` is `result`'s rounding."""
    own = format_of(typed.dtype)
    if finding.passes or own is None or "c" in (typed.dtype.kind, result.dtype.kind):
        return finding
    eps = coarsest(FLOAT64, own, format_of(result.dtype)).eps
    typed, result = widen(typed), widen(result)
    is_finite = np.isfinite(typed)
    values = np.where(is_finite, typed, 0)
    printing = min(_printings(values, own.eps), key=lambda p: -rms(p.step), default=None)
    if printing is None:
        return finding
    noise = _OWN_ROUNDINGS * eps * (np.abs(values).max() if sigma is None else np.abs(values))
    reach = printing.step / 2 + noise + (0 if sigma is None else _SIGMAS * sigma)
    with np.errstate(invalid="ignore"):
        is_right = is_same(typed, result) | (is_finite & (np.abs(result - typed) <= reach))
    _, distinct = np.unique(values[is_right], return_index=True)
    matched = np.log10(np.maximum(np.abs(values[is_right]) / np.asarray(reach)[is_right], 1))
    is_informative = matched[distinct].sum() >= _INFORMATIVE_DIGITS
    facts = {"significant" if printing.is_scientific else "decimals": printing.digits, "side": side}
    if is_right.all():
        return _all_match(finding, facts, printing, reach, values, is_informative)
    if not is_informative or is_right.mean() < 0.5 or (finding.firm and finding.cause):
        return finding
    return _some_differ(finding, facts, ~is_right, typed, result)


def _printings(values: Array, eps: float) -> Iterator[_Printing]:
    """The shortest that gives these values with fixed decimals, and the shortest with exponents."""
    size = np.abs(values)
    if not (values % _ROUND_FRACTION).any():
        return
    leading = np.floor(np.log10(np.where(size > 0, size, size.max()) * (1 + eps)))
    for is_scientific, first in ((False, leading.max()), (True, leading)):
        for digits in range(_MIN_DIGITS, FLOAT64.fraction_bits // 3):
            step = np.broadcast_to(10.0 ** (first + 1 - digits), values.shape)
            if (step <= 2 * eps * size).any():  # every number of this dtype lies on such a grid
                break
            if (np.abs(np.rint(values / step) * step - values) <= eps * size).all():
                count = digits if is_scientific else digits - 1 - int(leading.max())
                if is_scientific or count > 0:
                    yield _Printing(count, is_scientific, step)
                break


def _all_match(
    finding: Finding,
    facts: dict[str, Any],
    printing: _Printing,
    reach: Array,
    values: Array,
    is_informative: bool,
) -> Finding:
    kept = {key: fact for key, fact in finding.facts.items() if key not in _STALE}
    if sides := kept.get("sides"):
        right = {"kind": "rounding", "error": None}
        kept["sides"] = sides | {facts["side"]: sides[facts["side"]] | right}
    kind = "rounding" if is_informative else "undecided"
    found = replace(finding, facts=kept).overruled_by(Finding(kind, None, "printed_digits", facts))
    rtol = 10.0 ** (1 - printing.digits) if printing.is_scientific else 0.0
    atol = round_up(max(float((2 * reach - rtol * np.abs(values)).max()), 0.0))
    detects = rtol + atol / rms(values)
    tolerance = Tolerance(rtol=rtol, atol=atol, detects=detects) if is_informative else None
    return replace(found, resolution=rms(reach) / rms(values), tolerance=tolerance)


def _some_differ(
    finding: Finding, facts: dict[str, Any], wrong: Array, typed: Array, result: Array
) -> Finding:
    error = np.where(wrong, np.nan_to_num(np.abs(typed - result), nan=np.inf), 0)
    index = np.unravel_index(error.argmax(), error.shape)
    pair = (result[index], typed[index])[:: 1 if facts["side"] == "expected" else -1]
    worst = {"index": list(map(int, index)), "actual": float(pair[0]), "expected": float(pair[1])}
    facts = facts | {"mismatched": int(wrong.sum()), "total": wrong.size, "worst": worst}
    where = Where(ranges=bounds(wrong))
    return finding.overruled_by(Finding("bug", None, "typed_value_differs", facts, where=where))
