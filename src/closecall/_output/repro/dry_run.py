"""Choose what a case's script does, by running it: it claims only what it was seen to do."""

import contextlib
import io
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._analysis.measure.measurement import Measurement
from ..._core.errors import ignore_warnings
from ..._core.finding import FAULTS
from ..._core.thresholds import CLEARLY_BEYOND, explains, is_clearly_larger
from ..._program import compat
from ..._program.tensors import widen
from ..cases.case import SCRIPT, Case
from ..cases.script import ProgramListing, Rerun, ScriptOptions, script_text, tolerance_of

COMPILER = "torch.compile"
_COMPILER_NAMES = (COMPILER, "torch-compile", "compile", "inductor")
# Calibrated: an error within this factor of a right output's cannot be told from it by its norm.
_DISTINCT_ERRORS = 1.2


def checked_script(
    case: Case,
    listing: ProgramListing | None,
    measurement: Measurement | None,
    may_be_compiled: bool,
    folder: Path,
) -> str:
    """`folder` holds the case's arrays."""
    if measurement is None or listing is None:
        return script_text(case, ScriptOptions(listing, tolerance=tolerance_of(case)))
    options = ScriptOptions(listing)
    shows = not case.verdict and _LoadedScript(case, options, folder).fails("observed")
    if not shows and case.verdict.kind in FAULTS:
        limits = _error_limits(case, measurement)
        options = replace(options, error_limits=limits, is_hidden=not limits and not case.test)
    if case.test and not (shows or options.error_limits):
        options = replace(options, tolerance=tolerance_of(case))
    if listing.foreign_ops:
        return script_text(case, options)
    rerun = _rerun(case)
    loaded = _LoadedScript(case, replace(options, recomputes=True, rerun=rerun), folder)
    is_named = rerun.compiles or rerun.device != "cpu"
    # On the CPU it is the reference itself that runs, which may be the very kernel at fault.
    reproduces = (is_named or case.backend is None) and loaded.reproduces()
    if may_be_compiled and not reproduces:
        compiled = replace(rerun, compiles=True)
        if _LoadedScript(case, replace(options, rerun=compiled), folder).reproduces():
            rerun, reproduces = compiled, True
    chosen = replace(rerun, reproduces=reproduces) if reproduces or is_named else None
    return script_text(case, replace(options, recomputes=loaded.recomputes(), rerun=chosen))


class _LoadedScript:
    """The functions of a script, in this process."""

    def __init__(self, case: Case, options: ScriptOptions, folder: Path) -> None:
        self._names: dict[str, Any] = {"__name__": "repro", "__file__": str(folder / SCRIPT)}
        exec(compile(script_text(case, options), SCRIPT, "exec"), self._names)
        self._exact = self._names["load"]("exact")

    def fails(self, outputs: str | dict[str, Tensor], exact: Any = None) -> bool:
        outputs = self._names["load"](outputs) if isinstance(outputs, str) else outputs
        with contextlib.redirect_stdout(io.StringIO()):
            return bool(self._names["show"]("", outputs, exact or self._exact))

    def recomputes(self) -> bool:
        """An op may lack float64, or depend on its dtype, or be the float64 kernel at fault."""
        found = self._run("exact_result")
        return (
            found is not None
            and not self.fails(found)
            and all(
                self.fails(part, found) == self.fails(part) for part in ("observed", "expected")
            )
        )

    def reproduces(self) -> bool:
        again = self._run("run_again")
        if again is None or not self.fails(again):
            return False
        observed = self._names["load"]("observed")
        return again.keys() == observed.keys() and all(
            _is_alike(again[key], observed[key], self._exact[key])
            for key in again
            if self.fails(self._exact | {key: observed[key]})
        )

    def _run(self, function: str) -> dict[str, Tensor] | None:
        try:
            with ignore_warnings():
                return dict(self._names[function]())
        except Exception:  # noqa: BLE001 - the script then does without
            return None
        finally:
            torch.set_default_dtype(torch.float32)


def _is_alike(again: Tensor, observed: Tensor, exact: Tensor) -> bool:
    if not again.shape == observed.shape == exact.shape:
        return again.shape == observed.shape
    again, observed, exact = (widen(each) * 1.0 for each in (again, observed, exact))
    residual, error = (
        float((observed - each).abs().nan_to_num(0, 0).norm()) for each in (again, exact)
    )
    return again.isfinite().equal(observed.isfinite()) and (
        not residual or explains(residual, error)
    )


def _rerun(case: Case) -> Rerun:
    device = case.device or "cpu"
    is_cuda = torch.device(device).type == "cuda"
    backend, settings = "cuda" if is_cuda else "mkldnn", []
    for op in ("matmul", "conv"):
        if (value := compat.fp32_precision(backend, op)[0]()) != "none":
            settings.append(compat.fp32_precision_statement(backend, op, value))
    return Rerun(device, case.backend in _COMPILER_NAMES, settings)


def _error_limits(case: Case, measurement: Measurement) -> dict[str, float]:
    """For the worst output: halfway, in orders of magnitude, from a right error to its own.

    There is none if a right output may err as much.
    """
    index = measurement.worst_output
    stat, reference = measurement.stats[index], measurement.reference_stats[index]
    error, theirs = stat.relative_error, reference.relative_error
    if not (0 < error < math.inf and stat.rms_z > 0):
        return {}
    typical = error / stat.rms_z
    if theirs and is_clearly_larger(error, theirs):
        right = theirs
    elif theirs > CLEARLY_BEYOND * typical:  # the reference shares the fault
        right = typical
    else:
        right = max(theirs, typical)
    is_distinct = error > _DISTINCT_ERRORS * right
    return {case.outputs[index].key: math.sqrt(error * right)} if is_distinct else {}
