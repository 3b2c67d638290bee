"""Find the place that the wrong elements share. Rounding does not pick a place.

Two tests keep out the random tail of an error that is everywhere. The wrong elements must
stand well clear of the worst of the others. And naming the region must shorten the list of
which elements are wrong: a saving of b bits arises by chance at most once in 2^b times.
"""

from collections.abc import Iterator

import numpy as np

from .._arrays.convert import Array
from .._verdict import Finding, Where
from .difference import Difference
from .measures import bounds, extent, figures
from .regions import Region, log_choose, regions

__all__ = ["extent", "figures", "locate"]

# The k largest of a diffuse error and the next k differ by a factor of about 1.1 if it is
# Gaussian, and of 3 even if its tail is as heavy as 1/x (the medians' ranks are k/2 and 3k/2).
_CONTRAST = 3.5
_FIRM_CONTRAST = 10.0
# The last row of a 3 x 4 matrix saves 6 bits; 20 bits is one chance in a million.
_BITS, _FIRM_BITS = 5.0, 20.0
# An element within twice the limit may be a stray, and one wrong element in ten may be such.
_BARELY, _STRAY_SHARE = 2.0, 0.1
# A region must be a fair description, and leave enough outside it to show that the rest is right.
_MIN_DENSITY, _MAX_SHARE = 0.1, 0.75
# Elements with no common place are isolated faults only while they are this rare.
_MAX_SCATTERED_SHARE = 0.01
# One wrong element is firm evidence only beside this many others.
_FIRM_PEERS = 16


def locate(difference: Difference) -> Finding | None:
    """A bug confined to an element, a block, a tail, rows or columns. None if it is diffuse."""
    if difference.wrong.ndim == 0 or not difference.wrong.any():
        return None
    peers = _peers(difference)
    cores = list(_cores(difference))
    best, most = None, _BITS
    for core in cores:
        for region in regions(core) if np.count_nonzero(core) > 1 else ():
            if (saving := _saving(region, difference.wrong, peers)) > most:
                best, most = region, saving
    if best and (contrast := _contrast(difference, best.mask, peers)) >= _CONTRAST:
        firm = most >= _FIRM_BITS and contrast >= _FIRM_CONTRAST
        where = Where(ranges=bounds(best.mask))
        return Finding("bug", best.cause, best.topic, best.facts, firm, where)
    return _isolated(difference, cores[-1], peers)


def _peers(difference: Difference) -> Array:
    """The elements that could have gone wrong in the same way.

    Zeros and plain copies survive any loss of precision. Counted as right, they would make
    a loss in all the rest look like a region.
    """
    wrong = difference.wrong
    peers = np.ones(wrong.shape, bool)
    if difference.format is None:
        return peers
    for trait in (difference.expected != 0, np.broadcast_to(difference.sigma > 0, wrong.shape)):
        if trait[wrong].all():
            peers &= trait
    return peers & np.isfinite(difference.expected) | wrong


def _cores(difference: Difference) -> Iterator[Array]:
    """The wrong elements; then the same without those that are barely over the limit."""
    yield difference.wrong
    clear = difference.z > _BARELY * difference.limit
    if 0 < np.count_nonzero(clear) < np.count_nonzero(difference.wrong):
        yield clear


def _few_strays(inside: int, outside: int) -> bool:
    return outside <= max(1, _STRAY_SHARE * inside)


def _saving(region: Region, wrong: Array, peers: Array) -> float:
    """The bits saved by naming the region before listing the wrong elements."""
    total, size = int(peers.sum()), int((peers & region.mask).sum())
    amount, inside = int(wrong.sum()), int((wrong & region.mask).sum())
    fair = inside >= _MIN_DENSITY * size and size <= _MAX_SHARE * total
    if not fair or not _few_strays(inside, amount - inside):
        return 0.0
    listed = log_choose(size, inside) + log_choose(total - size, amount - inside)
    return log_choose(total, amount) - listed - region.bits


def _contrast(difference: Difference, mask: Array, peers: Array) -> float:
    """The typical wrong element inside, over the typical one of as many of the worst outside."""
    inside, outside = difference.z[mask & difference.wrong], difference.z[peers & ~mask]
    rank = outside.size - 1 - min(inside.size, outside.size) // 2
    rival = float(np.partition(outside, rank)[rank])
    typical = float(np.partition(inside, inside.size // 2)[inside.size // 2])
    # An error within one sigma is no smaller for having been lucky.
    return typical / max(rival, 1.0)


def _isolated(difference: Difference, core: Array, peers: Array) -> Finding | None:
    amount, total = int(core.sum()), int(peers.sum())
    rare = amount <= max(1, _MAX_SCATTERED_SHARE * total) and amount < total
    if not rare or not _few_strays(amount, int(difference.wrong.sum()) - amount):
        return None
    # With no region to vouch for them, the elements must be clear of the limit itself.
    contrast = _contrast(difference, core, peers)
    if contrast < _CONTRAST or difference.z[core].max() <= _BARELY * difference.limit:
        return None
    firm = contrast >= _FIRM_CONTRAST and total >= _FIRM_PEERS
    facts = {"amount": amount, "indices": np.argwhere(core)[:3].tolist()}
    return Finding("bug", "element", "wrong_elements", facts, firm, Where(ranges=bounds(core)))
