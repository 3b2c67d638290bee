"""Find the place that the wrong elements share. Rounding does not pick a place.

Two tests keep out the random tail of an error that is everywhere. The wrong elements must
stand well clear of the worst of the others. And naming the region must shorten the list of
which elements are wrong: a saving of b bits arises by chance at most once in 2^b times.
"""

import numpy as np

from ..._core.finding import Finding, Where
from ..convert import Array
from .difference import Difference
from .masks import Marks
from .regions import Region, log_choose, regions
from .sampling import scene_of
from .scene import BARELY, Scene

# The k largest of a diffuse error and the next k differ by a factor of about 1.1 if it is
# Gaussian, and of 3 even if its tail is as heavy as 1/x (the medians' ranks are k/2 and 3k/2).
_CONTRAST = 3.5
_FIRM_CONTRAST = 10.0
# The last row of a 3 x 4 matrix saves 6 bits; 20 bits is one chance in a million.
_BITS, _FIRM_BITS = 5.0, 20.0
# One wrong element in ten may be a stray that is barely over the limit.
_STRAY_SHARE = 0.1
# A region must be a fair description, and leave enough outside it to show that the rest is right.
_MIN_DENSITY, _MAX_SHARE = 0.1, 0.75
# Elements with no common place are isolated faults only while they are this rare.
_MAX_SCATTERED_SHARE = 0.01
# One wrong element is firm evidence only beside this many others.
_FIRM_PEERS = 16


def locate(difference: Difference) -> Finding | None:
    """A bug confined to an element, a block, a tail, rows or columns. None if it is diffuse."""
    return locate_in(scene_of(difference))


def locate_in(scene: Scene) -> Finding | None:
    wrong = scene.difference.wrong
    if not scene.shape or not wrong.any():
        return None
    peers = _peers(scene.difference)
    cores = scene.cores()
    best, most = None, _BITS
    for _, marks in cores:
        for region in regions(marks) if marks.amount > 1 else ():
            if (saving := _saving(scene, region, peers)) > most:
                best, most = region, saving
    if best and (contrast := _contrast(scene, best.covers(scene), peers)) >= _CONTRAST:
        firm = most >= _FIRM_BITS and contrast >= _FIRM_CONTRAST
        return Finding(
            "bug", best.cause, best.message_id, best.facts, firm, Where(ranges=best.ranges)
        )
    return _isolated(scene, *cores[-1], peers)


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


def _few_strays(inside: int, outside: int) -> bool:
    return outside <= max(1, _STRAY_SHARE * inside)


def _saving(scene: Scene, region: Region, peers: Array) -> float:
    """The bits saved by naming the region before listing the wrong elements."""
    wrong, mask = scene.difference.wrong, region.covers(scene)
    amount, inside = scene.count(wrong), scene.count(wrong & mask)
    total, size = scene.count(peers), scene.count_peers(peers, mask, region.volume)
    fair = inside >= _MIN_DENSITY * size and size <= _MAX_SHARE * total
    if not fair or not _few_strays(inside, amount - inside):
        return 0.0
    listed = log_choose(size, inside) + log_choose(total - size, amount - inside)
    return log_choose(total, amount) - listed - region.bits


def _contrast(scene: Scene, mask: Array, peers: Array) -> float:
    """The typical wrong element inside, over the typical one of as many of the worst outside."""
    inside, outside = mask & scene.difference.wrong, peers & ~mask
    amount, others = scene.count(inside), scene.count(outside)
    if not amount or not others:
        return 0.0
    rival = scene.largest_z(outside, min(amount, others) // 2)
    # An error within one sigma is no smaller for having been lucky.
    return scene.largest_z(inside, (amount - 1) // 2) / max(rival, 1.0)


def _isolated(scene: Scene, core: Array, marks: Marks, peers: Array) -> Finding | None:
    difference, amount, total = scene.difference, marks.amount, scene.count(peers)
    rare = amount <= max(1, _MAX_SCATTERED_SHARE * total) and amount < total
    if not rare or not _few_strays(amount, scene.count(difference.wrong) - amount):
        return None
    # With no region to vouch for them, the elements must be clear of the limit itself.
    contrast = _contrast(scene, core, peers)
    if contrast < _CONTRAST or difference.z[core].max() <= BARELY * difference.limit:
        return None
    firm = contrast >= _FIRM_CONTRAST and total >= _FIRM_PEERS
    indices = np.transpose(np.unravel_index(marks.earliest, marks.shape)).tolist()
    facts = {"amount": amount, "indices": indices}
    return Finding("bug", "element", "wrong_elements", facts, firm, Where(ranges=marks.ranges))
