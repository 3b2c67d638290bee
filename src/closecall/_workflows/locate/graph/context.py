"""For a fault that shows only in the whole graph: compile all of it, with its values as outputs.

Each op is then judged on the inputs that the compiled graph itself gave it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...._core.errors import InputError
from ...._program.capture.isolation import Call
from .capture import Scope, capture
from .runner import BATCH_BYTES, SubgraphRunner
from .state import SearchState
from .subgraph import GraphNode, Subgraph


def in_context(runner: SubgraphRunner, reference: Call, show: Callable[[str], None]) -> SearchState:
    whole, state = capture(reference, Scope()).part, SearchState(needs_context=True)
    for steps in _groups(whole):
        show(f"ops {steps[0].index + 1} to {steps[-1].index + 1}, inside the whole graph")
        graph_values = (value for step in steps for value in (*step.inputs, *step.results))
        taps = [value for value in graph_values if value.writer is not None]
        tapped = replace(whole, only=tuple(dict.fromkeys([*whole.outputs, *taps])))
        with suppress(InputError):  # the whole graph's own verdict then stands
            values = dict(zip(tapped.outputs, runner.outputs_of(tapped), strict=True))
            given = {value: tensor.to(value.dtype) for value, tensor in values.items()}
            for step in steps:
                hearing = runner.judge(Subgraph((step,)), [values[s] for s in step.results], given)
                state.count(hearing)
                if hearing.fails:
                    state.blame(hearing)
    return state


def _groups(whole: Subgraph) -> Iterator[list[GraphNode]]:
    group: list[GraphNode] = []
    nbytes = 0
    for step in whole.steps:
        group.append(step)
        nbytes += sum(value.nbytes for value in step.results)
        if nbytes >= BATCH_BYTES or step is whole.steps[-1]:
            yield group
            group, nbytes = [], 0
