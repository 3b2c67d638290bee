"""Faults that can be planted in any op's output."""

import random

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


def scale(values, seed):
    unit_roundoff = torch.finfo(values.dtype).eps / 2
    values.copy_(values.double() * (1 + max(64 * unit_roundoff, 2**-12)))


def replace_element(values, seed):
    """Flip one value's sign, and make it no smaller than is typical of the tensor."""
    finite = values.isfinite().nonzero()[:, 0]
    if len(finite):
        index = finite[random.Random(seed).randrange(len(finite))]
        old = values[index].item()
        size = max(abs(old), values[finite].double().abs().mean().item()) or 1.0
        values[index] = -size if old > 0 else size


def through_bfloat16(values, seed):
    if values.dtype == torch.float32:
        values.copy_(values.bfloat16())


FAULTS = {"scaled": scale, "element": replace_element, "bfloat16": through_bfloat16}


def faults_for(dtype):
    """With 16-bit inputs, a float32 output may rightly have passed through 16 bits."""
    wide = dtype in (torch.float32, torch.complex64)
    return [name for name in FAULTS if wide or name != "bfloat16"]


def stored_values(tensor):
    """A real view of the numbers that the tensor stores."""
    if tensor.layout != torch.strided:
        tensor = (tensor._values() if tensor.is_sparse else tensor.values()).detach()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def plant(fault, output, seed):
    """Spoil the first floating tensor in which the fault changes a finite value, or give None."""
    leaves, structure = tree_flatten(output)
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            continue
        if not (leaf.is_floating_point() or leaf.is_complex()):
            continue
        spoilt = leaf.detach().clone()
        stored = stored_values(spoilt)
        before, after = stored.flatten(), stored.flatten().clone()
        FAULTS[fault](after, seed)
        if (before.isfinite() & (after != before)).any():
            stored.copy_(after.view(stored.shape))
            leaves[position] = spoilt
            return tree_unflatten(leaves, structure)
    return None
