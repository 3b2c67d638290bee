"""Which calls of the two models do the same job, and which of their tensors mean the same."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch

from ...._analysis.exact_steps import squeezed
from ...._core.tree import Path
from .calls import ROOT, Edge, ModuleCall

Shape = tuple[int, ...]


@dataclass
class CallTree:
    # In the order of the calls.
    parents: dict[ModuleCall, ModuleCall | None] = field(default_factory=dict)
    # The shape of each tensor at a call's edge, and whether it holds floats.
    kinds: dict[ModuleCall, dict[Edge, tuple[Shape, bool]]] = field(default_factory=dict)
    results: list[Path] = field(default_factory=list)
    overwritten: set[Edge] = field(default_factory=set)  # inputs that a call wrote to
    devices: set[torch.device] = field(default_factory=set)

    def shape(self, edge: Edge) -> Shape:
        return self.kinds[edge.call][edge][0]


@dataclass(frozen=True)
class Link:
    """The tensors of `actual` that make up one of the reference's, as decoded tokens do."""

    parts: list[Edge]
    axis: int | None = None  # along which they are joined; None if the one is just like it


@dataclass
class Links:
    """By the reference's calls and edges."""

    parents: dict[ModuleCall, ModuleCall | None] = field(default_factory=dict)
    edges: dict[Edge, Link] = field(default_factory=dict)
    calls: dict[ModuleCall, ModuleCall] = field(default_factory=dict)  # by those of `actual`
    # Those that differ in name or in how they are called, and so may be paired wrongly.
    guessed: set[ModuleCall] = field(default_factory=set)

    # Those with an unpaired tensor like their result, such as a residual that is added later.
    bypassed: set[ModuleCall] = field(default_factory=set)

    @classmethod
    def of(
        cls, actual: CallTree, reference: CallTree, renamed: set[str], apart: set[str]
    ) -> "Links":
        """Modules that both call from the same place, `actual` as often or n times as often."""
        counts = [Counter(call.module for call in side.parents) for side in (actual, reference)]
        links, itself = cls(), dict[ModuleCall, ModuleCall]()

        def caller(
            side: CallTree, call: ModuleCall, paired: dict[ModuleCall, ModuleCall]
        ) -> ModuleCall | None:
            parent = side.parents[call]
            return parent and (paired.get(parent) or caller(side, parent, paired))

        for call in reference.parents:
            own, due = (each[call.module] for each in counts)
            if not own or own % due or call.module in apart:
                continue
            twins = [call._replace(turn=turn) for turn in range(call.turn, own, due)]
            parent = caller(reference, call, itself)
            if any(caller(actual, each, links.calls) != parent for each in twins):
                continue
            by_path = call.module not in renamed
            edges, has_ends = _edges(actual, twins, reference, call, by_path)
            if not (has_ends or (by_path and own == due)):
                continue
            is_reshaped = any(each.axis is not None for each in edges.values())
            has_other_edges = actual.kinds[twins[0]].keys() != reference.kinds[call].keys()
            if call != ROOT and (is_reshaped or has_other_edges or own != due or not by_path):
                links.guessed.add(call)
                linked = {*edges}, {part for each in edges.values() for part in each.parts}
                if any(map(_is_bypassed, (reference.kinds[call], actual.kinds[twins[0]]), linked)):
                    links.bypassed.add(call)
            links.parents[call], itself[call] = parent, call
            links.edges |= edges
            links.calls |= dict.fromkeys(twins, call)
        return links


def _edges(
    actual: CallTree, twins: list[ModuleCall], reference: CallTree, call: ModuleCall, by_path: bool
) -> tuple[dict[Edge, Link], bool]:
    """Also says whether the first input and the first output are among them.

    Arguments of other modules come in another order, so only the first is looked for.
    """
    due = reference.kinds[call]

    def link(edge: Edge, path: Path) -> Link | None:
        parts = [Edge(twin, edge.role, path) for twin in twins]
        kinds = [actual.kinds[part.call].get(part) for part in parts]
        if kinds == [due[edge]]:
            return Link(parts)
        shapes = [kind[0] for kind in kinds if kind and kind[1] == due[edge][1]]
        if len(shapes) < len(parts) or call == ROOT:
            return None
        axis = _axis(shapes, due[edge][0])
        return None if axis is None else Link(parts, axis)

    first, result = (next((e for e in due if e.role == r), None) for r in ("input", "output"))
    found = {
        edge: each
        for edge in due
        if (by_path or edge == result) and (each := link(edge, edge.path))
    }
    if first and first not in found and call != ROOT:
        taken = {each.parts[0] for each in found.values()}
        free = [e for e in actual.kinds[twins[0]] if e.role == "input" and e not in taken]
        if each := next(filter(None, (link(first, e.path) for e in free)), None):
            found[first] = each
    return found, first in found and result in found


def _is_bypassed(kinds: dict[Edge, tuple[Shape, bool]], linked: set[Edge]) -> bool:
    results = [kind for edge, kind in kinds.items() if edge.role == "output" and edge in linked]
    return any(kind in results for edge, kind in kinds.items() if edge not in linked)


def _axis(parts: Sequence[Shape], whole: Shape) -> int | None:
    """Along which the parts add up to the whole; or else to that but for dimensions of 1."""
    forms: list[Callable[[Shape], Shape]] = [tuple, squeezed]
    for form, axis in product(forms, range(len(parts[0]))):
        rests = {(len(each), each[:axis], each[axis + 1 :]) for each in parts}
        if len(rests) == 1:
            _, before, after = rests.pop()
            if form((*before, sum(each[axis] for each in parts), *after)) == form(whole):
                return axis
    return None
