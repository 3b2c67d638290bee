"""Several tensors as one real float64 vector, in which a complex number takes two places.

In that view PyTorch's complex gradients are those of a plain real function.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ..._core.formats import FLOAT64, Format, coarsest, format_of
from ..._program.ir import wide
from ..._program.tensors import rms, widen


@dataclass(frozen=True)
class TensorSpec:
    name: int | str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_parameter: bool = False

    @classmethod
    def of(cls, name: int | str, tensor: Tensor) -> "TensorSpec":
        return cls(name, tuple(tensor.shape), tensor.dtype, tensor.device)

    @property
    def parts(self) -> int:
        return 2 if self.dtype.is_complex else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.parts

    @property
    def format(self) -> Format:
        return format_of(self.dtype) or FLOAT64

    def shaped(self, numbers: Tensor) -> Tensor:
        """Its part of a vector as a tensor, still wide and on the CPU."""
        if self.dtype.is_complex:
            numbers = torch.view_as_complex(numbers.reshape(-1, 2).clone())
        return numbers.reshape(self.shape)


class ShapeChanged(Exception):
    """A function gave outputs of other shapes at a nearby input."""


class VectorSpace:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = list(specs)
        ends = [0, *accumulate(spec.size for spec in self.specs)]
        self.spans = [range(first, end) for first, end in pairwise(ends)]
        self.size = ends[-1]
        self.format = coarsest(FLOAT64, *(spec.format for spec in self.specs))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if [tuple(tensor.shape) for tensor in tensors] != [spec.shape for spec in self.specs]:
            raise ShapeChanged
        pairs = zip(tensors, self.specs, strict=True)
        parts = [widen(tensor).to(wide(spec.dtype)) for tensor, spec in pairs]
        reals = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
        return torch.cat([part.reshape(-1) for part in reals])

    def split(self, vector: Tensor) -> list[Tensor]:
        return list(vector.split([spec.size for spec in self.specs]))

    def wide(self, vector: Tensor) -> list[Tensor]:
        return list(map(TensorSpec.shaped, self.specs, self.split(vector)))

    def native(self, vector: Tensor) -> list[Tensor]:
        """Fresh tensors. They are narrowed on the CPU, since a device may have no float64."""
        pairs = zip(self.wide(vector), self.specs, strict=True)
        return [tensor.to(spec.dtype, copy=True).to(spec.device) for tensor, spec in pairs]

    def rounded(self, vector: Tensor) -> Tensor:
        pairs = zip(self.split(vector), self.specs, strict=True)
        return torch.cat([part.to(spec.dtype.to_real()).double() for part, spec in pairs])

    def typical(self, vector: Tensor) -> Tensor:
        """For each number, the RMS of the finite numbers in its tensor."""
        parts = self.split(vector.nan_to_num(0.0, 0.0, 0.0))
        return torch.cat([part.new_full(part.shape, rms(part)) for part in parts])

    def owner(self, position: int) -> tuple[TensorSpec, range]:
        return next(
            pair for pair in zip(self.specs, self.spans, strict=True) if position in pair[1]
        )


def part_of(vector: Tensor, span: range) -> Tensor:
    return vector[span.start : span.stop]


def bisect(span: range, pick: Callable[[range, range], range]) -> int:
    while len(span) > 1:
        span = pick(span[: len(span) // 2], span[len(span) // 2 :])
    return span[0]


def index_in(spec: TensorSpec, offset: int) -> list[int]:
    return [int(each) for each in np.unravel_index(offset // spec.parts, spec.shape)]


class RandomDirections:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def sizes(self, count: int) -> Tensor:
        """From 0.5 to 1, so that no element hides; in six bits, which every format holds."""
        steps = torch.randint(32, 64, (count,), generator=self._generator, device="cpu")
        return steps.double() / 64

    def signs(self, count: int) -> Tensor:
        return torch.randint(2, (count,), generator=self._generator, device="cpu").double() * 2 - 1

    def signed(self, count: int) -> Tensor:
        return self.sizes(count) * self.signs(count)

    def ragged(self, count: int) -> Tensor:
        """Signed, and with all their bits, so that products with them are rounded."""
        size = torch.rand(count, generator=self._generator, dtype=torch.float64, device="cpu")
        return (1 + size) / 2 * self.signs(count)
