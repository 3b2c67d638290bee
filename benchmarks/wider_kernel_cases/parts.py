"""Pieces that several families of this folder share."""

import torch
from kernel_cases.machine import F32, rounded


def wide(x):
    """A reference's `.float()`, which leaves float64 alone."""
    return x.to(torch.promote_types(x.dtype, F32))


def held(m, x, place="intermediate"):
    """A value that correct kernels keep wide, and a precision fault at this place does not."""
    dtype = m.narrowed(place)
    return rounded(x, dtype) if dtype else x


def shifted(x, by, fill=0.0):
    """Move the last dimension's entries up by `by` places, or down if it is negative."""
    source = torch.arange(x.shape[-1]) - by
    return x.roll(by, -1).masked_fill((source < 0) | (source >= x.shape[-1]), fill)
