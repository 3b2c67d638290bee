"""For a fault that shows only in the whole graph: compile all of it, with its values as outputs.

Each op is then judged on the inputs that the compiled graph itself gave it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...._core.errors import InputError
from ...._program.capture.isolation import Call
from .capture import Scope, capture
from .runner import BATCH_BYTES, Court
from .state import Ledger
from .subgraph import Part, Step


def in_context(court: Court, reference: Call, show: Callable[[str], None]) -> Ledger:
    whole, ledger = capture(reference, Scope()).part, Ledger(needs_context=True)
    for steps in _groups(whole):
        show(f"ops {steps[0].index + 1} to {steps[-1].index + 1}, inside the whole graph")
        slots = (slot for step in steps for slot in (*step.inputs, *step.results))
        taps = [slot for slot in slots if slot.writer is not None]
        tapped = replace(whole, only=tuple(dict.fromkeys([*whole.outputs, *taps])))
        with suppress(InputError):  # the whole graph's own verdict then stands
            values = dict(zip(tapped.outputs, court.outputs_of(tapped), strict=True))
            given = {slot: value.to(slot.dtype) for slot, value in values.items()}
            for step in steps:
                hearing = court.judge(Part((step,)), [values[s] for s in step.results], given)
                ledger.count(hearing)
                if hearing.fails:
                    ledger.blame(hearing)
    return ledger


def _groups(whole: Part) -> Iterator[list[Step]]:
    group: list[Step] = []
    nbytes = 0
    for step in whole.steps:
        group.append(step)
        nbytes += sum(slot.nbytes for slot in step.results)
        if nbytes >= BATCH_BYTES or step is whole.steps[-1]:
            yield group
            group, nbytes = [], 0
