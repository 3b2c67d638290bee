"""A plain run of each model, and the points at which the two runs can be compared."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...._analysis.error_model.noise import finite
from ...._analysis.validity import distance
from ...._arrays.convert import is_array_like
from ...._core.errors import InputError
from ...._core.tree import Path, StructureMismatch, align, flatten
from ...._program.execute import widen
from ...._program.tensors import to_tensor
from ..disk_store import Spool, Stored, same_bits
from .calls import ROOT, Point, Run, Visit
from .models import Subject
from .trees import tensors_in_objects, tensors_of


@dataclass
class Trace:
    parents: dict[Visit, Visit | None] = field(default_factory=dict)  # in the order of the calls
    kinds: dict[Point, tuple[tuple[int, ...], bool]] = field(default_factory=dict)
    results: list[Path] = field(default_factory=list)
    overwritten: set[Point] = field(default_factory=set)  # inputs that a call wrote to
    devices: set[torch.device] = field(default_factory=set)


def outputs_of(visit: Visit, returned: Any) -> dict[Path, Tensor]:
    if visit != ROOT:  # in a tuple, so that a bare tensor pairs with the first of several
        return tensors_of(returned if isinstance(returned, tuple | list) else (returned,))
    return _results(returned) | tensors_in_objects(returned)


def _results(returned: Any) -> dict[Path, Tensor]:
    found = {path: leaf for path, leaf in flatten(returned).items() if is_array_like(leaf)}
    plain = tensors_of(returned)
    return {p: plain[p] if p in plain else to_tensor(leaf, "a result") for p, leaf in found.items()}


def trace(subject: Subject, see: Callable[[Trace, Point, Tensor], None], grad: bool) -> Trace:
    found, stack = Trace(), list[Visit]()

    def note(point: Point, tensor: Tensor) -> None:
        found.kinds[point] = tuple(tensor.shape), tensor.is_floating_point() or tensor.is_complex()
        found.devices.add(tensor.device)
        with torch._C.DisableTorchFunction():
            see(found, point, tensor)

    def visitor(visit: Visit, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found.parents[visit] = stack[-1] if stack else None
        inputs = {Point(visit, "input", p): t for p, t in tensors_of((args, kwargs)).items()}
        for point, tensor in inputs.items():
            note(point, tensor)
        versions = {p: t._version for p, t in inputs.items() if not t.is_inference()}
        stack.append(visit)
        try:
            returned = run(args, kwargs)
        finally:
            stack.pop()
        found.overwritten |= {p for p, before in versions.items() if inputs[p]._version != before}
        if visit == ROOT:
            found.results = list(_results(returned))
            if not found.results:
                raise InputError(
                    f"{subject.title} returned no tensor; only returned values are judged"
                )
        for path, tensor in outputs_of(visit, returned).items():
            note(Point(visit, "output", path), tensor)
        return returned

    subject.run(visitor, grad=grad)
    return found


class Pairing:
    """What the model under test had at each point, under the reference's name for that point."""

    def __init__(self, actual: Subject, reference: Subject, spool: Spool, grad: bool) -> None:
        self.spool, self.grad = spool, grad
        self._stored: dict[Point, Stored] = {}
        self.aliases: dict[Point, Point] = {}  # results that `actual` has under another path
        self.drift: dict[Visit, float] = {}  # between the plain runs, at each call's first output
        self.is_identical = True
        self.actual = trace(actual, self._keep, grad)
        self.reference = trace(reference, self._compare, grad)
        self.parents = _common_calls(self.actual, self.reference)
        self.is_identical &= self.actual.kinds == self.reference.kinds

    def _keep(self, _: Trace, point: Point, tensor: Tensor) -> None:
        self._stored[point] = self.spool.put(tensor)

    def _compare(self, so_far: Trace, point: Point, tensor: Tensor) -> None:
        if so_far.results and not self.aliases:
            self._pair_results(so_far.results)
        stored = self._stored.get(point)
        if stored is None or stored.shape != tensor.shape:
            return
        is_same = same_bits(theirs := self.spool.get(stored), tensor)
        self.is_identical &= is_same
        if point.role == "output" and point.visit not in self.drift:
            self.drift[point.visit] = 0.0 if is_same else relative_error(theirs, tensor)

    def _pair_results(self, paths: list[Path]) -> None:
        try:
            own = align({path: path for path in self.actual.results}, paths)
        except StructureMismatch as mismatch:
            raise InputError(
                f"actual returns {mismatch}; wrap either model in a function that returns what"
                " both have, such as `lambda x: model(x).logits`"
            ) from mismatch
        pairs = zip(own, paths, strict=True)
        self.aliases = {Point(ROOT, "output", a): Point(ROOT, "output", b) for a, b in pairs}
        self._stored |= {new: self._stored[old] for old, new in self.aliases.items()}

    def stored(self, point: Point) -> Stored | None:
        """None unless both have a tensor there that could mean the same."""
        if point.visit == ROOT and point in self.aliases.values():
            return self._stored[point]
        kind = self.actual.kinds.get(point)
        return self._stored[point] if kind and kind == self.reference.kinds.get(point) else None

    def owner(self, point: Point) -> Visit:
        """The call whose own code works this tensor out."""
        return (self.parents[point.visit] or ROOT) if point.role == "input" else point.visit

    def lineage(self, visit: Visit | None) -> list[Visit]:
        """The call, and those that it lies in, innermost first."""
        return [] if visit is None else [visit, *self.lineage(self.parents[visit])]

    def unpaired(self, side: Trace) -> dict[str, Visit]:
        """The outermost modules that only this side calls so, with the call that they lie in."""
        return {
            visit.module: parent
            for visit, parent in side.parents.items()
            if visit not in self.parents and parent is not None and parent in self.parents
        }


def _common_calls(first: Trace, second: Trace) -> dict[Visit, Visit | None]:
    """Those of modules that both call equally often and from the same place, with that place."""
    counts = [Counter(visit.module for visit in side.parents) for side in (first, second)]
    common: dict[Visit, Visit | None] = {}

    def caller(side: Trace, visit: Visit) -> Visit | None:
        parent = side.parents[visit]
        return parent if parent is None or parent in common else caller(side, parent)

    for visit in second.parents:
        is_as_often = counts[0][visit.module] == counts[1][visit.module]
        if is_as_often and caller(first, visit) == caller(second, visit):
            common[visit] = caller(second, visit)
    return common


def relative_error(actual: Tensor, expected: Tensor) -> float:
    gap, size = distance(actual, expected), float(finite(widen(expected) * 1.0).norm())
    return gap / size if size else math.inf if gap else 0.0
