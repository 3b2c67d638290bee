"""What the op families share: inputs, and a Problem made from a kernel and its faults."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from .machine import BF16, F16, F64, HALVES, PRECISION_FAULTS, machines, witness_machines


def stable_hash(text):
    return zlib.crc32(text.encode())


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


class Inputs:
    """The name of one problem, and its random tensors."""

    def __init__(self, seed, family, dtype, shape, kind="normal", tag=None):
        self.family, self.dtype, self.kind = family, dtype, kind
        details = ["x".join(map(str, shape)), kind, *([tag] if tag else [])]
        self.name = f"{family}/{dtype_name(dtype)}/{'-'.join(details)}"
        self.generator = torch.Generator().manual_seed(stable_hash(f"{self.name}{seed}"))

    def __call__(self, *shape, kind=None, scale=1.0, dtype=None):
        normal = partial(torch.randn, generator=self.generator, dtype=F64)
        uniform = partial(torch.rand, generator=self.generator, dtype=F64)
        values = {
            "normal": lambda: normal(shape),
            "positive": lambda: uniform(shape),
            "offset": lambda: normal(shape) + (8 if self.dtype in HALVES else 100),
            "heavy": lambda: normal(shape) * normal(shape).exp(),
            "rows": lambda: normal(shape) * 10 ** (4 * uniform(*shape[:-1], 1) - 3),
            "tiny": lambda: normal(shape) * (1e-2 if self.dtype == F16 else 1e-3),
            "minute": lambda: normal(shape) * 1e-9,
            "wide": lambda: normal(shape) * 4,
            "large": lambda: normal(shape) * 40,
            "gain": lambda: 1 + normal(shape) / 4,
        }[kind or self.kind]()
        return (values * scale).to(dtype or self.dtype)

    def normal(self, *shape, **options):
        return self(*shape, kind="normal", **options)

    def gain(self, *shape, **options):
        return self(*shape, kind="gain", **options)

    def weight(self, fan_in, fan_out):
        return self.normal(fan_in, fan_out, scale=fan_in**-0.5)

    def indices(self, count, limit, skew=1):
        """Integers below the limit; a skew above 1 makes the low ones common."""
        return (torch.rand(count, generator=self.generator) ** skew * limit).long()


@dataclass
class Fault:
    candidate: Callable
    truth: str
    cause: str
    twin: str | None = None  # the correct implementation that it was made from


@dataclass
class Problem:
    name: str
    family: str
    dtype: torch.dtype
    args: tuple
    reference: Callable
    precision: str | None
    correct: dict[str, Callable]
    witnesses: dict[str, Callable]
    faults: dict[str, Fault]
    pinned: tuple[str, ...]  # correct implementations that always become cases


def launch(kernel, machine, out_dtype, *args):
    outputs = kernel(machine, *map(machine.load, args))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs = (machine.write(outputs[0]), *outputs[1:])
    return tuple(out if out.is_complex() else out.to(out_dtype) for out in outputs)


def problem(
    inputs,
    args,
    reference,
    kernel,
    faults,
    *,
    correct=None,
    lossy=None,
    pinned=(),
    precision=None,
    out_dtype=None,
):
    """Make a Problem from `kernel(machine, *args)` and space-separated fault names.

    `correct` adds real implementations. `lossy` names real ones that are known to
    accumulate in the narrow dtype; if "torch" is among them, the reference run in the
    inputs' dtype is not counted as correct.
    """
    dtype, lossy = inputs.dtype, lossy or {}

    def bind(machine):
        return partial(launch, kernel, machine, out_dtype or dtype)

    pool = machines(dtype, precision)
    good = {"torch": reference} | {name: bind(m) for name, m in pool.items()}
    good |= correct or {}
    bad = {
        f"{name}-accumulates-narrow": Fault(function, "precision-loss", dtype_name(dtype))
        for name, function in lossy.items()
    }
    hosts = [name for name in pool if not precision or name.startswith("tf32")]
    for fault in faults.split():
        twin = hosts[stable_hash(inputs.name + fault) % len(hosts)]
        truth = "precision-loss" if fault in PRECISION_FAULTS else "bug"
        candidate = bind(replace(pool[twin], fault=fault))
        bad[fault] = Fault(candidate, truth, PRECISION_FAULTS.get(fault, fault), twin)
    return Problem(
        name=inputs.name,
        family=inputs.family,
        dtype=dtype,
        args=tuple(args),
        reference=reference,
        precision=precision,
        correct={name: function for name, function in good.items() if name not in lossy},
        witnesses={k: bind(m) for k, m in witness_machines(dtype, precision).items()},
        faults=bad,
        pinned=("tf32-rounded", "tf32-truncated") if precision else tuple(pinned),
    )


def gradients(forward, wrt):
    """The reference of a backward kernel: (grad_output, *inputs) to gradients."""

    def backward(grad, *inputs):
        inputs = [t.detach().requires_grad_(i in wrt) for i, t in enumerate(inputs)]
        found = torch.autograd.grad(forward(*inputs), [inputs[i] for i in wrt], grad)
        return found[0] if len(found) == 1 else found

    return backward


def with_threads(count, function):
    def threaded(*args):
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            return function(*args)
        finally:
            torch.set_num_threads(before)

    return threaded


def channels_last(function):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}

    def relaid(t):
        return t.contiguous(memory_format=formats[t.ndim]) if t.ndim in formats else t

    return lambda *args: function(*map(relaid, args))


def with_numpy(function):
    """Run on arrays in the inputs' dtype; bfloat16, which numpy lacks, in float32."""

    def wrapped(*args):
        arrays = [(t.float() if t.dtype == BF16 else t).numpy() for t in args]
        out = torch.from_numpy(np.array(function(*arrays)))
        return out.to(BF16) if args[0].dtype == BF16 else out

    return wrapped
