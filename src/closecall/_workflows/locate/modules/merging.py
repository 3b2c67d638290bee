"""Submodules that differ on purpose and make up for each other, as a folded batch norm does."""

import math
from dataclasses import dataclass, field

from .calls import Visit
from .checks import Check
from .ops import inspect
from .pairing import Pairing
from .passes import Forward, Models

# Differences have cancelled if under this share of them reaches their caller's output.
_CANCELLED = 0.25
# An argument that is off by half its own size may just be written otherwise, as a mask can be.
_OTHER_CONVENTION = 0.5


@dataclass
class Merger:
    checks: list[Check]  # those that stand
    wholes: set[Visit] = field(default_factory=set)  # right as a whole, though not part by part
    nearly: dict[Visit, float] = field(default_factory=dict)  # wrong as a whole, by this little


def merge(models: Models, parts: list[Check]) -> Merger:
    pairing = models.pairing
    sizes = _candidates(pairing, [check for check in parts if check.is_fault])
    if not sizes:
        return Merger(parts)
    whole = Forward(models, outside(pairing, set(sizes)), set(sizes))
    whole.run()
    if whole.obstacle:
        return Merger(parts)
    # Faults that merely fade must not be excused, so the check must be sharp and the formula equal.
    wrong = {
        check.owner
        for check in whole.checks
        if not check.verdict or (check.verdict.resolution or 0) > _CANCELLED * sizes[check.owner]
    }
    passed = [check for check in whole.checks if check.owner not in wrong]
    wrong |= {culprit.check.owner for culprit in inspect(whole, passed).culprits}
    right = {check.owner for check in passed} - wrong
    kept = [check for check in parts if right.isdisjoint(pairing.lineage(check.owner))]
    nearly = {
        check.owner: check.error
        for check in whole.checks
        if check.is_fault and sizes[check.owner] > _OTHER_CONVENTION > check.error
    }
    return Merger(kept + [check for check in passed if check.owner in right], right, nearly)


def outside(pairing: Pairing, wholes: set[Visit]) -> set[Visit]:
    return {visit for visit in pairing.parents if wholes.isdisjoint(pairing.lineage(visit)[1:])}


def _candidates(pairing: Pairing, faults: list[Check]) -> dict[Visit, float]:
    """The innermost calls in which differences seem to cancel, with the size of those."""
    inside: dict[Visit, list[Check]] = {}
    for check in faults:
        for visit in pairing.lineage(check.owner):
            inside.setdefault(visit, []).append(check)
    sizes = {visit: _size(checks) for visit, checks in inside.items()}

    def cancels(visit: Visit) -> bool:
        return pairing.drift.get(visit, math.inf) < _CANCELLED * sizes[visit]

    innermost = {next(filter(cancels, pairing.lineage(each.owner)), None) for each in faults}
    found = {visit for visit in innermost if visit is not None}
    return {visit: sizes[visit] for visit in found & outside(pairing, found)}


def _size(checks: list[Check]) -> float:
    """It takes two to cancel, so the second largest counts. None counts as more than 100%."""
    if any(check.verdict.kind != "bug" for check in checks):
        return 0.0
    errors = sorted(min(check.error or 1.0, 1.0) for check in checks)
    if len(errors) > 1:
        return errors[-2]
    return errors[0] if checks[0].point.role == "input" and errors[0] > _OTHER_CONVENTION else 0.0
