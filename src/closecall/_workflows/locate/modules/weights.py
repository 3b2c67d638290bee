"""Tell by their weights which modules of two models are the same, whatever their names."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from ...._program.tensors import same_bits

Contents = tuple[int, int]  # how many elements, and their checksum


def checksum(tensor: Tensor) -> int:
    """The same in any order of the elements, and the sum of the checksums of any parts."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize]
    return int(values.view(words).numpy().sum(dtype="int64"))


def contents(tensors: Iterable[Tensor]) -> Contents:
    """What stays the same when weights are fused, split or reordered."""
    return _total([(each.numel(), checksum(each)) for each in tensors])


def _total(parts: list[Contents]) -> Contents:
    return sum(size for size, _ in parts), sum(bits for _, bits in parts) % 2**64


def is_same(first: Tensor, second: Tensor) -> bool:
    """As it is, or transposed."""
    return same_bits(first, second) or same_bits(first, second.permute(*range(second.ndim)[::-1]))


def is_reordered(first: Tensor, second: Tensor) -> bool:
    """As the rows of a query projection are, for the other way to pair rotary features."""
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and not is_same(first, second) and checksum(first) == checksum(second)


def same_weights(
    first: Mapping[str, Sequence[Tensor]], second: Mapping[str, Sequence[Tensor]]
) -> dict[str, str]:
    """Names in `first`, by those in `second`. Modules with equal weights pair up in order."""
    of_one = cache(lambda tensor: contents([tensor]))

    def grouped(modules: Mapping[str, Sequence[Tensor]]) -> dict[Contents, list[str]]:
        groups: dict[Contents, list[str]] = {}
        for name, weights in modules.items():
            if parts := list(map(of_one, weights)):
                group = groups.setdefault(_total(parts), [])
                # A wrapper has the weights of what it wraps, and may do more.
                group[:] = [*(each for each in group if not name.startswith(f"{each}.")), name]
        return groups

    theirs = grouped(first)
    return {
        name: other
        for key, names in grouped(second).items()
        if len(names) == len(theirs.get(key, ()))
        for name, other in zip(names, theirs[key], strict=True)
    }
