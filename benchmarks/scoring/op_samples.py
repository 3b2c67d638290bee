"""PyTorch's OpInfo samples, and the CPU output of each."""

import copy
import math
import random
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

UNINITIALISED = "uninitialised memory"
EMPTY_OPS = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


class NoAnswer(Exception):
    """The sample has no defined answer; the message says why."""


def seed_generators(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def isolated(tree):
    """Copy with strides, offsets and aliasing kept, since some ops write to their inputs."""
    # deepcopy cannot copy every sparse layout, so those go in as already copied.
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return copy.deepcopy(tree, {id(t): t.clone() for t in tensors if t.layout != torch.strided})


@dataclass
class Sample:
    op: Any
    dtype: torch.dtype
    index: int  # among all of the op's samples, whichever were chosen
    seed: int
    args: tuple
    kwargs: dict
    defined_part: Any  # of the output: what has a gradient, free of signs and undefined entries

    def fresh_arguments(self):
        """Also rewinds the generators, for the random ops that OpInfo does not seed."""
        seed_generators(self.seed)
        return isolated((self.args, self.kwargs))

    def is_uninitialised(self):
        if self.op.name in ("resize_", "resize_as_"):
            tensor, target = self.args[:2]
            return math.prod(getattr(target, "shape", target)) > tensor.numel()
        return self.op.name in EMPTY_OPS

    def output(self):
        if self.is_uninitialised():
            raise NoAnswer(UNINITIALISED)
        args, kwargs = self.fresh_arguments()
        try:
            output = self.op.op(*args, **kwargs)
        except Exception as error:
            raise NoAnswer("the op raises") from error
        numeric = torch.Tensor | int | float | complex
        if not any(isinstance(leaf, numeric) for leaf in tree_leaves(output)):
            raise NoAnswer("no tensor or number returned")
        return output


def all_ops():
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    return list(op_db)


def samples(op, dtype, count, seed, requires_grad=False):
    """Give `count` samples, one from each equal stretch of the op's list; 0 gives all."""
    seed = zlib.crc32(f"{op.full_name}{dtype}{seed}".encode())
    seed_generators(seed)
    found = list(op.sample_inputs("cpu", dtype, requires_grad, set_seed=False))
    count = min(count or len(found), len(found))
    chooser = random.Random(seed)
    for part in range(count):
        index = chooser.randrange(len(found) * part // count, len(found) * (part + 1) // count)
        sample = found[index]
        args = (sample.input, *sample.args)
        own_seed, kwargs = (seed + index) % 2**32, dict(sample.kwargs)
        yield Sample(op, dtype, index, own_seed, args, kwargs, sample.output_process_fn_grad)
