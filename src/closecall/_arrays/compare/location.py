"""Find the place that the wrong elements share. Rounding does not pick a place.

Two tests keep out the random tail of an error that is everywhere. The wrong elements must
stand well clear of the worst of the others. And naming the region must shorten the description
of which elements are wrong: a saving of b bits arises by chance at most once in 2^b times.
"""

import numpy as np

from ..._core.finding import Finding, Where
from ..convert import Array
from .difference import Difference
from .masks import MaskSummary
from .regions import Region, log_choose, regions

# Calibrated: the k largest of a diffuse error and the next k differ by a factor of about 1.1 if it
# is Gaussian, and of 3 even if its tail is as heavy as 1/x (the medians' ranks are k/2 and 3k/2).
_CONTRAST, _FIRM_CONTRAST = 3.5, 10.0
# Calibrated: the last row of a 3 x 4 matrix, which saves 6 bits, should be named.
_MIN_BITS = 5.0
# Derived: 2^-20 is one chance in a million.
_FIRM_BITS = 20.0
# Calibrated: one wrong element in ten may lie elsewhere, barely over the limit.
_MAX_OUTSIDE_SHARE = 0.1
# Calibrated: a region must be a fair description, and leave enough outside it to show that the
# rest is right.
_MIN_DENSITY, _MAX_SHARE = 0.1, 0.75
# Calibrated: elements with no common place are isolated faults only while they are this rare.
_MAX_ISOLATED_SHARE = 0.01
# Calibrated: one wrong element is firm evidence only among this many that could have been.
_FIRM_AT_RISK = 16


def locate(difference: Difference) -> Finding | None:
    """A bug confined to an element, a block, a tail, rows or columns. None if it is diffuse."""
    if not difference.shape or not difference.wrong.any():
        return None
    at_risk = _at_risk(difference)
    # Elements that are barely over the limit may be noise, so the search is also made without them.
    wrong, clear = difference.wrong_summaries()
    has_marginal = 0 < clear.count < wrong.count
    best, most = None, _MIN_BITS
    for summary in (wrong, clear) if has_marginal else (wrong,):
        for region in regions(summary) if summary.count > 1 else ():
            if (saved := _bits_saved(difference, region, at_risk)) > most:
                best, most = region, saved
    if best and (contrast := _contrast(difference, best.covers(difference), at_risk)) >= _CONTRAST:
        firm = most >= _FIRM_BITS and contrast >= _FIRM_CONTRAST
        where = Where(ranges=best.ranges)
        return Finding("bug", best.cause, best.message_id, best.facts, firm, where)
    # With no region to vouch for them, the elements must be clear of the limit itself.
    return _isolated(difference, clear, at_risk) if clear.count else None


def _at_risk(difference: Difference) -> Array:
    """The elements that could have gone wrong in the same way.

    Zeros and plain copies survive any loss of precision. Counted as right, they would make
    a loss in all the rest look like a region.
    """
    wrong = difference.wrong
    at_risk = np.ones(wrong.shape, bool)
    if difference.format is None:
        return at_risk
    for trait in (difference.expected != 0, np.broadcast_to(difference.sigma > 0, wrong.shape)):
        if trait[wrong].all():
            at_risk &= trait
    return at_risk & np.isfinite(difference.expected) | wrong


def _is_nearly_all(inside: int, total: int) -> bool:
    return total - inside <= max(1, _MAX_OUTSIDE_SHARE * inside)


def _bits_saved(difference: Difference, region: Region, at_risk: Array) -> float:
    """By naming the region before listing the wrong elements."""
    mask = region.covers(difference)
    wrong, inside = difference.count(difference.wrong), difference.count(difference.wrong & mask)
    total, size = difference.count(at_risk), difference.count_within(at_risk, mask, region.volume)
    is_fair = inside >= _MIN_DENSITY * size and size <= _MAX_SHARE * total
    if not is_fair or not _is_nearly_all(inside, wrong):
        return 0.0
    listed = log_choose(size, inside) + log_choose(total - size, wrong - inside)
    return log_choose(total, wrong) - listed - region.bits


def _contrast(difference: Difference, mask: Array, at_risk: Array) -> float:
    """The median z of the wrong elements inside, over that of as many of the worst outside."""
    inside, outside = mask & difference.wrong, at_risk & ~mask
    wrong, others = difference.count(inside), difference.count(outside)
    if not wrong or not others:
        return 0.0
    background = difference.largest_z(outside, min(wrong, others) // 2)
    # An error within one sigma is no smaller for having been lucky.
    return difference.largest_z(inside, (wrong - 1) // 2) / max(background, 1.0)


def _isolated(difference: Difference, clear: MaskSummary, at_risk: Array) -> Finding | None:
    total = difference.count(at_risk)
    is_rare = clear.count <= max(1, _MAX_ISOLATED_SHARE * total) and clear.count < total
    if not is_rare or not _is_nearly_all(clear.count, difference.count(difference.wrong)):
        return None
    contrast = _contrast(difference, difference.clearly_wrong, at_risk)
    if contrast < _CONTRAST:
        return None
    firm = contrast >= _FIRM_CONTRAST and total >= _FIRM_AT_RISK
    indices = np.transpose(np.unravel_index(clear.earliest, clear.shape)).tolist()
    facts = {"amount": clear.count, "indices": indices}
    return Finding("bug", "element", "wrong_elements", facts, firm, Where(ranges=clear.ranges))
