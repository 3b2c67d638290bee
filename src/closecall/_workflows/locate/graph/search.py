"""Judge a model through a back end: as a whole, and then in parts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from ...._arrays.convert import is_array_like
from ...._core.errors import CannotFollow
from ...._core.progress import Progress
from ...._core.tree import flatten, label
from ...._output.repro import save_case
from ...._precision import Request
from ...._program.capture.isolation import Call, isolated
from ...._program.tensors import to_tensor
from ...._verdict import Verdict
from ...backends import Backend
from ...judge import obstacle
from .assessing import Hearing
from .capture import Scope, capture
from .conclusion import conclude
from .context import in_context
from .runner import Court
from .state import Ledger
from .subgraph import Part
from .windows import DependsOnPlace, Walk


def locate_in_graph(
    backend: Backend, reference: Call, request: Request, save: Path | None
) -> Verdict:
    """The verdict on the first part that the back end gets wrong, with the rest as evidence.

    Raises:
        InputError: The reference raised, or the back end cannot compile it.
    """
    court = Court(backend, request, reference.seed, may_run_backward=torch.is_grad_enabled())
    try:
        with Progress() as progress:
            progress.show("compiling the whole graph")
            whole = _hear_whole(court, reference)
            ledger = _search(court, reference, whole, progress.show)
    except CannotFollow as error:
        return obstacle(error).verdict(str(request.declared))
    verdict = conclude(ledger, whole, court)
    if save is None or verdict:
        return verdict
    case = ledger.first or whole
    return save_case(
        save, verdict, case.reference, case.observed, request=request, backend=backend.name
    )


def _hear_whole(court: Court, reference: Call) -> Hearing:
    """The user's own callable, since the parts are only rebuilt from it."""
    needs_autograd = capture(reference, Scope(is_full=bool)).needs_autograd
    with torch.set_grad_enabled(needs_autograd and torch.is_grad_enabled()):
        with isolated(reference, keep_weights=True) as (args, kwargs), court.backend.running():
            returned = court.backend.compile(reference.function)(*args, **kwargs)
            observed = {
                path: to_tensor(leaf, "its output").clone()
                for path, leaf in flatten(returned).items()
                if is_array_like(leaf)
            }
            if not observed:
                raise ValueError(f"it returned {type(returned).__name__} with no tensor in it")
            del returned
        court.compiles += 1
        outputs = observed.get((), {label(path): each for path, each in observed.items()})
        return Hearing(Part(()), reference, outputs, court.request)


def _search(court: Court, reference: Call, whole: Hearing, show: Callable[[str], None]) -> Ledger:
    walk = partial(Walk, court, reference, show)
    try:
        ledger = walk().run()
    except DependsOnPlace:
        ledger = in_context(court, reference, show)
        return ledger if ledger.culprits else walk(trusts_batches=True).run()
    if ledger.culprits or not whole.fails:
        return ledger

    def further_looks() -> Iterator[Ledger]:
        if court.has_run_backward:  # a graph for inference gets other fusions
            with suppress(DependsOnPlace):
                yield walk(backward=False).run()
        yield in_context(court, reference, show)
        # A back end may swap modules by their class, which rebuilding them as ops has lost.
        yield walk(backward=False, keeps_own_modules=True, trusts_batches=True).run()

    return next((each for each in further_looks() if each.culprits), ledger)
