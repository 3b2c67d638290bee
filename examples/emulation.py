"""TF32 on any CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def to_tf32(x):
    """Round float32 to 10 fraction bits, by adding half of the 13 bits that are dropped."""
    return ((x.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


class EmulatedTF32(TorchDispatchMode):
    """Rounds the operands of matrix products. Fused attention keeps its precision."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            args = *args[:-2], to_tf32(args[-2]), to_tf32(args[-1])
        return op(*args, **(kwargs or {}))
