"""The first stage: all that an entry point must say before a result can be judged."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._core.errors import InputError
from .._core.finding import Finding
from .._core.progress import Progress
from .._core.tree import Path, flatten, label
from .._precision import Precision, PrecisionSpec
from .._program.capture.isolation import Call
from .._program.capture.trace import Trace, record_anywhere
from .._program.tensors import to_tensor

Outputs = dict[Path, Tensor]


@dataclass(frozen=True)
class Problem:
    reference: Call | Trace  # a call is recorded when its program is first needed
    observed: Outputs  # on the CPU
    precision: PrecisionSpec
    devices: set[torch.device] = field(default_factory=set)  # on which `observed` was computed

    @classmethod
    def of(cls, reference: Call, actual: Any, precision: PrecisionSpec) -> "Problem":
        """From arrays of any library, nested or not."""
        if not (leaves := flatten(actual)):
            raise InputError(f"actual is {type(actual).__name__}, with no array in it")
        devices = {leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor)}
        observed = {path: to_tensor(leaf, "actual") for path, leaf in leaves.items()}
        return cls(reference, observed, precision, devices)

    @cached_property
    def trace(self) -> Trace:
        if isinstance(self.reference, Trace):
            return self.reference
        with Progress("running the reference"):
            return record_anywhere(self.reference, self.devices)

    @property
    def contract(self) -> Precision:
        return self.precision.settle(self.trace.observed)

    def at_output(self, index: int, finding: Finding) -> Finding:
        return finding.at(output=label(self.trace.paths[index]))
