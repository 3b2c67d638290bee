"""A plain run of each model, and the points at which the two runs can be compared."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...._arrays.convert import is_array_like
from ...._core.errors import InputError
from ...._core.tree import Path, StructureMismatch, align, flatten
from ...._program import compat
from ...._program.tensors import is_float, relative_error, same_bits, to_tensor
from ..disk_store import DiskStore, Stored
from .calls import ROOT, Edge, ModuleCall, Run
from .models import Model, tensors_in_objects, tensors_of


@dataclass
class CallTree:
    # In the order of the calls.
    parents: dict[ModuleCall, ModuleCall | None] = field(default_factory=dict)
    kinds: dict[Edge, tuple[tuple[int, ...], bool]] = field(default_factory=dict)
    results: list[Path] = field(default_factory=list)
    overwritten: set[Edge] = field(default_factory=set)  # inputs that a call wrote to
    devices: set[torch.device] = field(default_factory=set)


def outputs_of(call: ModuleCall, returned: Any) -> dict[Path, Tensor]:
    if call != ROOT:  # in a tuple, so that a bare tensor pairs with the first of several
        return tensors_of(returned if isinstance(returned, tuple | list) else (returned,))
    return _results(returned) | tensors_in_objects(returned)


def _results(returned: Any) -> dict[Path, Tensor]:
    found = {path: leaf for path, leaf in flatten(returned).items() if is_array_like(leaf)}
    plain = tensors_of(returned)
    return {p: plain[p] if p in plain else to_tensor(leaf, "a result") for p, leaf in found.items()}


def run_plain(model: Model, see: Callable[[CallTree, Edge, Tensor], None], grad: bool) -> CallTree:
    found, stack = CallTree(), list[ModuleCall]()

    def note(edge: Edge, tensor: Tensor) -> None:
        found.kinds[edge] = tuple(tensor.shape), is_float(tensor)
        found.devices.add(tensor.device)
        with compat.no_function_modes():
            see(found, edge, tensor)

    def interceptor(
        call: ModuleCall, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        found.parents[call] = stack[-1] if stack else None
        inputs = {Edge(call, "input", p): t for p, t in tensors_of((args, kwargs)).items()}
        for edge, tensor in inputs.items():
            note(edge, tensor)
        versions = {p: compat.version(t) for p, t in inputs.items() if not t.is_inference()}
        stack.append(call)
        try:
            returned = run(args, kwargs)
        finally:
            stack.pop()
        found.overwritten |= {
            p for p, before in versions.items() if compat.version(inputs[p]) != before
        }
        if call == ROOT:
            found.results = list(_results(returned))
            if not found.results:
                raise InputError(
                    f"{model.title} returned no tensor; only returned values are judged"
                )
        for path, tensor in outputs_of(call, returned).items():
            note(Edge(call, "output", path), tensor)
        return returned

    model.run(interceptor, grad=grad)
    return found


class ModulePairing:
    """What the model under test had at each point, under the reference's name for that point."""

    def __init__(self, actual: Model, reference: Model, store: DiskStore, grad: bool) -> None:
        self.store, self.grad = store, grad
        self._stored: dict[Edge, Stored] = {}
        self.aliases: dict[Edge, Edge] = {}  # results that `actual` has under another path
        # Between the plain runs, at each call's first output.
        self.total_errors: dict[ModuleCall, float] = {}
        self.is_identical = True
        self.actual = run_plain(actual, self._keep, grad)
        self.reference = run_plain(reference, self._compare, grad)
        self.parents = _common_calls(self.actual, self.reference)
        self.is_identical &= self.actual.kinds == self.reference.kinds

    def _keep(self, _: CallTree, edge: Edge, tensor: Tensor) -> None:
        self._stored[edge] = self.store.put(tensor)

    def _compare(self, so_far: CallTree, edge: Edge, tensor: Tensor) -> None:
        if so_far.results and not self.aliases:
            self._pair_results(so_far.results)
        stored = self._stored.get(edge)
        if stored is None or stored.shape != tensor.shape:
            return
        is_same = same_bits(theirs := self.store.get(stored), tensor)
        self.is_identical &= is_same
        if edge.role == "output" and edge.call not in self.total_errors:
            self.total_errors[edge.call] = 0.0 if is_same else relative_error(theirs, tensor)

    def _pair_results(self, paths: list[Path]) -> None:
        try:
            own = align({path: path for path in self.actual.results}, paths)
        except StructureMismatch as mismatch:
            raise InputError(
                f"actual returns {mismatch}; wrap either model in a function that returns what"
                " both have, such as `lambda x: model(x).logits`"
            ) from mismatch
        pairs = zip(own, paths, strict=True)
        self.aliases = {Edge(ROOT, "output", a): Edge(ROOT, "output", b) for a, b in pairs}
        self._stored |= {new: self._stored[old] for old, new in self.aliases.items()}

    def stored(self, edge: Edge) -> Stored | None:
        """None unless both have a tensor there that could mean the same."""
        if edge.call == ROOT and edge in self.aliases.values():
            return self._stored[edge]
        kind = self.actual.kinds.get(edge)
        return self._stored[edge] if kind and kind == self.reference.kinds.get(edge) else None

    def owner(self, edge: Edge) -> ModuleCall:
        """The call whose own code works this tensor out."""
        return (self.parents[edge.call] or ROOT) if edge.role == "input" else edge.call

    def lineage(self, call: ModuleCall | None) -> list[ModuleCall]:
        """The call, and those that it lies in, innermost first."""
        return [] if call is None else [call, *self.lineage(self.parents[call])]

    def unpaired(self, side: CallTree) -> dict[str, ModuleCall]:
        """The outermost modules that only this side calls so, with the call that they lie in."""
        return {
            call.module: parent
            for call, parent in side.parents.items()
            if call not in self.parents and parent is not None and parent in self.parents
        }


def _common_calls(first: CallTree, second: CallTree) -> dict[ModuleCall, ModuleCall | None]:
    """Those of modules that both call equally often and from the same place, with that place."""
    counts = [Counter(call.module for call in side.parents) for side in (first, second)]
    common: dict[ModuleCall, ModuleCall | None] = {}

    def caller(side: CallTree, call: ModuleCall) -> ModuleCall | None:
        parent = side.parents[call]
        return parent if parent is None or parent in common else caller(side, parent)

    for call in second.parents:
        is_as_often = counts[0][call.module] == counts[1][call.module]
        if is_as_often and caller(first, call) == caller(second, call):
            common[call] = caller(second, call)
    return common
