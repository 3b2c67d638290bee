"""All that a kernel's call gives: what it returns, and the arguments that it writes."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._analysis.pipeline import Assessment
from .._analysis.problem import Outputs, Problem
from .._core.errors import InputError, TraceError
from .._core.finding import Finding, Where
from .._core.tree import StructureMismatch, align, flatten, label, replaced
from .._precision import PrecisionSpec
from .._program.capture.isolation import Call, Launch, is_plain, written_path
from .._program.capture.trace import Trace
from .._program.tensors import same_bits, to_tensor


@dataclass(frozen=True, eq=False)
class KernelResults:
    returned: Outputs
    changed: dict[str, Tensor]  # the arguments that hold other values now, on the CPU
    handed_back: frozenset[str]  # those of them that it returned too
    originals: dict[str, Tensor]
    devices: set[torch.device]

    @classmethod
    def of(cls, launch: Launch, destinations: Collection[str] = ()) -> "KernelResults":
        """`destinations` count as written, even if they are as they were."""
        arguments = launch.arguments.items()
        changed = {
            name: x for name, x in arguments if name in destinations or name in launch.changed
        }
        results = launch.live.values()
        handed_back = {n for n, x in changed.items() if any(shares_storage(y, x) for y in results)}
        changed = {name: to_tensor(each, name).clone() for name, each in changed.items()}
        return cls(
            launch.returned, changed, frozenset(handed_back), launch.originals, launch.devices
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, KernelResults)
            and _are_identical(self.returned, other.returned)
            and _are_identical(self.changed, other.changed)
        )

    def __hash__(self) -> int:
        return len(self.returned)

    def problem(self, reference: Call | Trace, precision: PrecisionSpec) -> Problem:
        """The reference is recorded here, since only that shows which arguments are results."""
        problem = Problem(reference, self.returned, precision, self.devices)
        with suppress(TraceError):  # its assessment will say so
            return replace(problem, reference=problem.trace, observed=self._results(problem.trace))
        return problem

    def _results(self, trace: Trace) -> Outputs:
        names = _judged(trace)
        written = {written_path(name): self._now(name) for name in names}
        due = trace.paths[: len(trace.paths) - len(names)]
        returned = self.returned
        if due and not returned:
            returned = {(i,): self._now(name) for i, name in enumerate(self.destinations(trace))}
            if not returned:
                raise InputError("actual returned no tensor, and wrote none to an argument")
        if not (due and written):
            return written or returned
        with suppress(StructureMismatch):
            returned = dict(zip(due, align(returned, due), strict=True))
        return returned | written

    def _now(self, name: str) -> Tensor:
        return self.changed[name] if name in self.changed else to_tensor(self.originals[name], name)

    def destinations(self, trace: Trace) -> list[str]:
        """If it returns nothing: the arguments that hold what the reference returns."""
        names, values = _judged(trace), trace.program.outputs
        due = values[: len(values) - len(names)]
        if self.returned or not due:
            return []
        own = dict(zip(values[len(due) :], names, strict=True))
        others, found = [name for name in self.changed if name not in names], []
        others += [name for name in self.originals if name in trace.unread - {*others}]
        for value in due:
            alike = [name for name in others if self._now(name).shape == value.shape]
            same = [name for name in alike if self._now(name).dtype == value.dtype]
            fitting = same or alike or [name for name in others if name in self.changed]
            if name := own.get(value) or next(iter(fitting), None):
                found.append(name)
                others = [each for each in others if each != name]
        return found

    def stray(self, trace: Trace) -> list[str]:
        """The arguments that only the kernel wrote, and that are none of its results."""
        results = {*_judged(trace), *self.handed_back, *self.destinations(trace)}
        return [name for name in self.changed if name not in results]

    def concluded(self, finding: Finding, assessment: Assessment) -> Finding:
        if (trace := assessment.trace) is None:
            return finding
        for name in _judged(trace) if finding.is_fault else ():
            if name not in self.changed and finding.where.output == label(written_path(name)):
                place = Where(output=finding.where.output)
                never = Finding("bug", "unwritten", "never_written", {"name": name}, True, place)
                finding = finding.overruled_by(never)
        if stray := self.stray(trace):
            return finding.with_note("stray_write", casts_doubt=finding.passes, arguments=stray)
        return finding


def with_zeros(call: Call, names: Collection[str]) -> Call:
    """A buffer that holds the result already would hide whether the kernel writes it."""
    leaves = flatten((call.args, call.kwargs)).items()
    zeros = {path: torch.zeros_like(x) for path, x in leaves if call.names[path] in names}
    args, kwargs = replaced((call.args, call.kwargs), zeros)
    return replace(call, args=args, kwargs=kwargs)


def shares_storage(result: Any, tensor: Tensor) -> bool:
    if isinstance(result, np.ndarray):
        start = result.ctypes.data
    elif isinstance(result, Tensor) and is_plain(result) and result.device == tensor.device:
        start = result.data_ptr()
    else:
        return False
    storage = tensor.untyped_storage()
    return 0 <= start - storage.data_ptr() < storage.nbytes()


def _judged(trace: Trace) -> tuple[str, ...]:
    return (trace.call and trace.call.written) or ()


def _are_identical(first: Mapping[Any, Tensor], second: Mapping[Any, Tensor]) -> bool:
    return first.keys() == second.keys() and all(same_bits(first[p], second[p]) for p in first)
