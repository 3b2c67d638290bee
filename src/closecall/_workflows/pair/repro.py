"""Of all the hearings behind a verdict, the one that shows it: a side, against a program."""

import sys
from dataclasses import replace
from typing import Any

import torch

from ..._output.repro.material import ReproData, main_device
from ..._precision import PrecisionSpec
from ..._program.ir import Program
from ..._verdict import Verdict
from .assessing import Hearing
from .comparison import NAMES, Comparison
from .recorded import judge_recorded
from .sides import Side


def select_repro(
    verdict: Verdict, comparison: Comparison, precision: PrecisionSpec, test: dict[str, Any]
) -> ReproData | None:
    """None if no program says what the result should be.

    The sides are heard again, so that a run that saves nothing need not keep its hearings.
    """
    heard: list[tuple[Side, Hearing]] = []
    if judge_recorded(comparison, precision, lambda *pair: heard.append(pair)) is None or not heard:
        return None
    sides = verdict.evidence.get("sides", {})
    blamed = [name for name, facts in sides.items() if facts["kind"] != "rounding"]

    def aptness(pair: tuple[Side, Hearing]) -> tuple[bool, ...]:
        side, hearing = pair
        is_the_verdict = not verdict and hearing.verdict.summary == verdict.summary
        return is_the_verdict, not hearing.verdict, side.name in blamed, side.name == NAMES[0]

    side, hearing = max(reversed(heard), key=aptness)
    name, observed, trial = side.name, side.tensor, hearing.trial
    if hearing.verdict and blamed and name not in blamed:  # measured in its hearing, as the other
        name, observed = blamed[0], trial.trace.outputs[0]
        trial = replace(trial, trace=replace(trial.trace, outputs=[side.tensor]), measurement=None)
    is_opaque = sides.get(name, {}).get("opaque", False)
    return ReproData(
        verdict,
        {(): observed},
        trial,
        call=None,
        device=main_device(_devices(side.program)),
        test=test | {"observed": name},
        may_be_compiled=is_opaque and "torch._inductor.compile_fx" in sys.modules,
    )


def _devices(program: Program) -> set[torch.device]:
    moved_to = {node.kwargs.get("device") for node in program.nodes}
    held_on = {leaf.data.device for leaf in program.leaves if leaf.data is not None}
    return {each for each in moved_to | held_on if each is not None}
