"""One step with a wrong constant or a wrong factor, whose value is fitted to the error."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._formats import FLOAT32, FLOAT64
from .._rounding.noise import finite
from .._rounding.rules import rule_for
from .._rounding.scalars import scalar_positions
from .._tape.program import Node
from .._verdict import Finding
from . import intermediates
from .case import Case, Change, Guess, place, sites, unchanged

# The probe must stand clear of float64 rounding, and stay where the response is linear.
_SMALLEST_PROBE, _LARGEST_PROBE = 1e-7, 1e-2
# A direction this close to the error's is worth following; a curved path needs a few steps.
_PROMISING, _STEPS = 0.6, 5
_SETTLED = 1e-3  # a report prints three digits of the factor's distance from 1


def guesses(case: Case) -> Iterator[Guess]:
    nodes = case.nodes()
    with_constants = [node for node in nodes if _constant(node) is not None]
    others = [node for node in nodes if node.name != "add" or _constant(node) is None]
    for candidates, is_constant in ((with_constants, True), (others, False)):
        for site in sites(candidates):
            if case.work_left > 0 and (factor := _fit(case, site, is_constant)) is not None:
                finding = _finding(case, site, is_constant, factor)
                yield Guess(finding, _changes(site, is_constant, factor), repeats_exactly=True)


def _constant(node: Node) -> float | None:
    if rule_for(node).is_fallback or node.name == "pow" or scalar_positions(node) != [1]:
        return None
    return node.args[1] if node.args[1] and not isinstance(node.args[1], complex) else None


def _scaled(is_constant: bool, factor: float, node: Node, args: Any, kwargs: Any) -> Tensor:
    if is_constant:
        return unchanged(node, (args[0], args[1] * factor, *args[2:]), kwargs)
    return unchanged(node, args, kwargs) * factor


def _changes(nodes: list[Node], is_constant: bool, factor: float) -> dict[Node, Change]:
    return dict.fromkeys(nodes, partial(_scaled, is_constant, factor))


def _fit(case: Case, nodes: list[Node], is_constant: bool) -> float | None:
    """The secant method on the least-squares factor. None if this is not the place."""
    probe = min(max(case.relative_error, _SMALLEST_PROBE), _LARGEST_PROBE)
    last, last_z = 1.0, torch.zeros_like(case.z)
    factor = 1 - (_LARGEST_PROBE if nodes[0].name == "add" and is_constant else probe)
    for step in range(_STEPS):
        output = case.predict(_changes(nodes, is_constant, factor))
        if output is None:
            return None
        z = case.in_sigma(output)
        direction = z - last_z
        along = finite(torch.vdot(direction, case.z - z).real / direction.norm() ** 2).item()
        left = (case.z - z - along * direction).norm().item() / case.size
        if left**2 > 1 - _PROMISING**2:
            return None
        last, last_z, factor = factor, z, factor + along * (factor - last)
        if nodes[0].name == "add" and is_constant and factor < 0 < last:
            factor = 0.0  # an epsilon is more often missing than negative, and may be under a root
        if step and abs(factor - last) <= _SETTLED * abs(factor - 1):
            break
    return factor


def _finding(case: Case, nodes: list[Node], is_constant: bool, factor: float) -> Finding:
    if case.arithmetic is FLOAT64 and abs(factor - 1) <= FLOAT32.eps:
        return intermediates.finding(nodes, FLOAT32, "constant")
    node = nodes[0]
    due = _constant(node) if is_constant else None
    facts = {"step": node.name, "factor": factor, "due": due}
    cause = "offset" if is_constant and node.name in ("add", "sub", "rsub") else "scale"
    return Finding("bug", cause, "wrong_constant", facts, where=place(nodes))
