"""Turn the content of ACTUAL into outputs that pair with the reference's.

A file can lose what a result had: the order of its parts, or their dtype. Judged as it is,
a correct result would then be called a bug.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays.io.files import Saved, position
from .._core import tree
from .._core.errors import InputError
from .._core.tree import substitute
from .._program.tensors import to_tensor

Tensors = dict[tree.Path, Tensor]

# NumPy has no bfloat16 or float8, so they are often saved through a view as one of these.
_RAW_BITS = (torch.int16, torch.uint16, torch.int8, torch.uint8)


@dataclass(frozen=True)
class SavedOutput:
    content: Any
    path: Path
    format: str

    @cached_property
    def tensors(self) -> Tensors:
        return {
            at: to_tensor(leaf, f"{tree.label(at)!r} in {self.path}" if at else str(self.path))
            for at, leaf in tree.flatten(self.content).items()
        }

    @property
    def dtype(self) -> str | None:
        """The one that all the outputs share, if they do."""
        names = {_dtype(tensor) for tensor in self.tensors.values()}
        return names.pop() if len(names) == 1 else None

    @property
    def is_in_doubt(self) -> bool:
        """Whether it takes the reference's own result to make sense of this one."""
        return self._is_unordered or any(t.dtype in _RAW_BITS for t in self.tensors.values())

    @property
    def _is_unordered(self) -> bool:
        return self.format == "safetensors" and isinstance(self.content, Mapping)

    def matched(self, expected: Tensors) -> "SavedOutput":
        named = any(isinstance(key, str) for at in expected for key in at)
        output = self
        if self._is_unordered and not named and len(self.tensors) == len(expected):
            output = replace(self, content=self._by_shape(expected))
        with suppress(tree.StructureMismatch):  # the judge reports that
            output.refuse_raw_bits(expected)
        return output

    def _by_shape(self, expected: Tensors) -> tuple[Tensor, ...]:
        def trait(tensor: Tensor) -> object:
            return tensor.shape, tensor.is_floating_point()

        by_trait = {trait(tensor): tensor for tensor in self.tensors.values()}
        wanted = [trait(tensor) for tensor in expected.values()]
        if len(by_trait) == len(wanted) and set(by_trait) == set(wanted):
            return tuple(by_trait[each] for each in wanted)
        raise InputError(
            f"{self.path} does not keep the order of its arrays, and their shapes do not settle"
            " it; name them '0', '1', ... in the order of the reference's outputs"
        )

    def refuse_raw_bits(self, expected: Tensors) -> None:
        paired = tree.align(self.tensors, list(expected))
        for got, due in zip(paired, expected.values(), strict=True):
            if got.dtype in _RAW_BITS and due.is_floating_point() and due.itemsize == got.itemsize:
                raise InputError(
                    f"{self.path} holds {_dtype(got)} where the reference gives {_dtype(due)};"
                    f" if those are raw bits, save them as {_dtype(due)} in .safetensors or .pt"
                )


def unpack_output(saved: Saved, path: Path) -> SavedOutput:
    content = saved.content
    if isinstance(content, Mapping):
        if len(content) == 1:  # a lone array's name may be only what the format demanded
            (content,) = content.values()
        elif all(position(key) is not None for key in content):
            content = tuple(content[key] for key in sorted(content, key=lambda k: position(k) or 0))
    output = SavedOutput(content, path, saved.format)
    if not output.tensors:
        raise InputError(f"{path} holds no arrays")
    if saved.format == "pt":
        return output
    # A mapped array is copied to become a tensor, and once is enough.
    made = {id(leaf): output.tensors[at] for at, leaf in tree.flatten(content).items()}
    return replace(output, content=substitute(content, np.ndarray, lambda leaf: made[id(leaf)]))


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
