"""Of all the assessments behind a finding, the one that shows it: a side, against a program."""

from dataclasses import replace
from typing import Any

import torch

from ..._core.finding import Finding
from ..._output.repro.saving import ReproData
from ..._precision import PrecisionSpec
from ..._program import compat
from ..._program.ir import Program
from .assessing import SideFinding
from .comparison import NAMES, Comparison
from .recorded import judge_recorded
from .sides import Side


def select_repro(
    finding: Finding, comparison: Comparison, precision: PrecisionSpec, test: dict[str, Any]
) -> ReproData | None:
    """None if no program says what the result should be.

    The sides are assessed again, so that a run that saves nothing need not keep its measurements.
    """
    assessed: list[tuple[Side, SideFinding]] = []
    if not (
        judge_recorded(comparison, precision, lambda *pair: assessed.append(pair)) and assessed
    ):
        return None
    sides = finding.facts.get("sides", {})
    blamed = [name for name, facts in sides.items() if facts["kind"] != "rounding"]

    def aptness(pair: tuple[Side, SideFinding]) -> tuple[bool, ...]:
        side, own = pair[0], pair[1].finding
        is_the_fault = (own.message_id, own.cause) == (finding.message_id, finding.cause)
        return (
            is_the_fault and not own.passes,
            not own.passes,
            side.name in blamed,
            side.name == NAMES[0],
        )

    side, found = max(reversed(assessed), key=aptness)
    name, measurement = side.name, found.measurement
    problem = replace(found.problem, devices=_devices(side.program))
    if found.passes and blamed and name not in blamed:  # measured beside this one, as the other
        name, measurement, trace = blamed[0], None, problem.trace
        swapped = replace(trace, outputs=[side.tensor])
        problem = replace(problem, reference=swapped, observed={(): trace.outputs[0]})
    may_be_compiled = sides.get(name, {}).get("opaque", False) and compat.has_inductor_run()
    return ReproData(
        finding, problem, measurement, None, test | {"observed": name}, may_be_compiled
    )


def _devices(program: Program) -> set[torch.device]:
    moved_to = {node.kwargs.get("device") for node in program.nodes}
    held_on = {leaf.data.device for leaf in program.leaves if leaf.data is not None}
    return {each for each in moved_to | held_on if each is not None}
