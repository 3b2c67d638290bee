"""Save a comparison that a test made as a case."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._arrays.convert import to_numpy
from ..._core.errors import TraceError
from ..._core.finding import Finding
from ..._output.cases.case import Case, outputs_at
from ..._output.cases.script import ScriptOptions, script_text, tolerance_of
from ..._output.cases.storage import write_case
from ..._precision import PrecisionSpec
from ..._verdict import render
from .comparison import NAMES, Comparison

if TYPE_CHECKING:
    from ..._output.repro.saving import ReproData


def save_comparison(
    folder: Path, finding: Finding, comparison: Comparison, precision: PrecisionSpec, test: str
) -> Path:
    """If `folder` is taken, as by an earlier run, the case gets a number after its name."""
    about: dict[str, Any] = {
        "id": test,
        "observed": NAMES[0],
        **{name: getattr(comparison, name) for name in ("rtol", "atol", "equal_nan")},
    }
    data: ReproData | None = None
    if "torch" in sys.modules and any(each.value for each in comparison.operands):
        from ..._output.repro.saving import write_repro
        from .repro import select_repro

        with suppress(TraceError):
            data = select_repro(finding, comparison, precision, about)
        if data:
            return write_repro(folder, data, numbered=True)
    case = _of_arrays(finding, comparison, about)
    script = script_text(case, ScriptOptions(tolerance=tolerance_of(case)))
    return write_case(folder, case, lambda _: script, numbered=True)


def _of_arrays(finding: Finding, comparison: Comparison, about: dict[str, Any]) -> Case:
    sides = [to_numpy(each.data, "a compared value") for each in comparison.operands]
    with suppress(ValueError):  # the shapes are what differs
        sides = list(np.broadcast_arrays(*sides))
    (output,) = outputs = outputs_at([()])
    arrays = {"observed": {output.key: sides[0]}, "expected": {output.key: sides[1]}}
    return Case(render(finding), outputs, arrays, test=about)
