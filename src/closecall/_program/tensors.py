"""Outputs and inputs from any library as plain CPU tensors."""

from typing import Any

import torch
from torch import Tensor

from .._arrays.convert import to_numpy
from .._arrays.sides import copied
from .._core.errors import InputError


def to_tensor(value: Any, name: str) -> Tensor:
    """`name` says what the value is, for the message if it cannot be used."""
    if isinstance(value, Tensor):
        if value.is_meta or value.is_nested or value.is_quantized:
            kind = "meta" if value.is_meta else "nested" if value.is_nested else "quantized"
            raise InputError(f"{name} is a {kind} tensor; give its values as a plain tensor")
        # To the CPU before any widening: the device may have no float64.
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        return tensor if tensor.layout == torch.strided else tensor.to_dense()
    array = to_numpy(value, name)
    if not (array.flags.c_contiguous and array.flags.writeable):
        array = copied(array)
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes, which torch knows by the same name
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
