"""What the open-set cases share: Kernel, the labels, and two helpers.

A case file lists its KERNELS. A kernel's FAULT constexpr names the fault to plant, and is
empty for the control. No fault reads or writes outside a buffer, so all are repeatable.

The faults are model-labelled, and were labelled before any judge ran on them. A label
lists each cause that would be true, and would not mislead the kernel's author. A place is
listed only if the fault confines the error to it, and `scale` only if a constant factor is
the fault. Naming no cause is always accepted. Do not fit a label to a judge's answer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class Fault:
    kind: str
    truth: str
    causes: frozenset[str]


@dataclass(frozen=True)
class Kernel:
    name: str
    inputs: Callable  # draws the arguments from PyTorch's seeded generator
    reference: Callable
    launch: Callable  # takes the fault's name, then the arguments
    faults: dict[str, Fault]


def bug(truth, causes=""):
    return Fault("bug", truth, frozenset(causes.split()))


def loss(truth, causes=""):
    return Fault("precision-loss", truth, frozenset(causes.split()))


def wide(x):
    """Like x.float(), but leaves float64 alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@triton.jit
def keep_bits(x, BITS: tl.constexpr):
    """Round float32 to BITS fraction bits."""
    bits = x.to(tl.int32, bitcast=True) + (1 << (22 - BITS))
    return (bits >> (23 - BITS) << (23 - BITS)).to(tl.float32, bitcast=True)
