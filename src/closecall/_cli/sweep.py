"""`closecall sweep`: check the options, run the sweep, and report on it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from .._core.errors import InputError
from .._core.progress import Progress
from .._output.results.exports import overrides
from .._output.results.grouping import group
from .._output.results.outcome import Outcome
from .._output.results.root_causes import with_root_causes
from .._output.results.writing import STDOUT
from .._precision import parse_precision
from .._workflows.sweep.plan import (
    DEFAULT_PRECISION,
    SampleId,
    Shard,
    SweepPlan,
    Target,
    dtype_named,
)
from .._workflows.sweep.sweep import Sweep
from .._workflows.workers.journal import Journal
from .._workflows.workers.processes import Service
from .console import warn
from .reports import Reports
from .workers import checked_seconds, workers_for

# A kernel takes milliseconds. A compiler's first program takes up to a minute on a busy machine.
_TIMEOUT, _COMPILER_TIMEOUT = 60.0, 300.0
_WORKER = "closecall._workflows.sweep.worker.serve"
_INTERNAL_ERROR = 3  # as an exit status; the results are then kept


@dataclass(frozen=True)
class SweepOptions:
    device: str
    backend: str | None
    ops: str | None
    dtypes: str | None
    gradients: bool
    samples: str
    only: str | None
    precision: str | None
    timeout: float | None
    shard: str

    def plan(self) -> SweepPlan:
        parse_precision(self.precision)
        is_compiler = self.backend is not None and ":" not in self.backend
        usual = _COMPILER_TIMEOUT if is_compiler else _TIMEOUT
        timeout = usual if self.timeout is None else checked_seconds("--timeout", self.timeout)
        target = Target(self.device, self.backend, self.precision or DEFAULT_PRECISION, timeout)
        if self.only is not None:
            if self.ops or self.dtypes or Shard.parse(self.shard).parts > 1:
                raise InputError("--only names its own op and dtype, and cannot be sharded")
            only = SampleId.parse(self.only)
            if self.gradients and not only.backward:
                raise InputError("--only runs one pass; for the backward, end it with /backward")
            return SweepPlan(target, None, (only.dtype,), only.backward, None, Shard(), only)
        if self.samples != "all" and not (self.samples.isdecimal() and int(self.samples)):
            raise InputError(f"--samples takes a number above 0, or all; not {self.samples!r}")
        dtypes = tuple(
            dict.fromkeys(map(dtype_named, _names("dtypes", self.dtypes) or ["float32"]))
        )
        count = None if self.samples == "all" else int(self.samples)
        ops, shard = _names("ops", self.ops), Shard.parse(self.shard)
        return SweepPlan(target, ops, dtypes, self.gradients, count, shard, None)


def _names(option: str, text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    if not (names := tuple(text.replace(",", " ").split())):
        raise InputError(f"--{option} is empty; give names with commas between them")
    return names


def run(
    options: SweepOptions, reports: Reports, scheduler: str | None, workers: int | None, fresh: bool
) -> int:
    journals: list[Journal] = []

    def work(outcome: Outcome) -> list[str] | None:
        plan = options.plan()
        service = Service(_WORKER, json.dumps(asdict(plan.target)), plan.target.device)
        pool = workers_for(service, scheduler, workers)
        _check_writable(reports)
        if outcome.problems:
            return None
        with Progress() as progress, pool as started:
            journals.append(Sweep(plan, started, progress.show, warn).run(outcome, fresh))
        outcome.entries, outcome.groups = group(with_root_causes(outcome.entries))
        outcome.overrides = overrides(outcome.entries)
        if plan.shard.parts > 1:
            outcome.shard = plan.shard.part or plan.shard.parts, plan.shard.parts
        return []

    try:
        status = reports.run(work)
    except KeyboardInterrupt:
        warn("run the same command again to resume")
        raise
    if journals and status != _INTERNAL_ERROR:
        journals[0].remove()
    return status


def _check_writable(reports: Reports) -> None:
    """Now, and not after an hour's work."""
    for option, file in reports.files.items():
        path = Path(file)
        place = path if path.exists() else path.resolve().parent
        if file != STDOUT and (path.is_dir() or not os.access(place, os.W_OK)):
            raise InputError(f"--{option}: {file} cannot be written; does its folder exist?")
