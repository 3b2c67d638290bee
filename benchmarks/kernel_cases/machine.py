"""A model of a kernel's arithmetic.

A family writes its kernel once, against a Machine. Machines differ in the ways that the
contract leaves open (summation order, fusion, fast math), which gives the correct
implementations. A Machine that carries one named fault gives a faulty implementation,
and the same Machine without the fault is its twin.

The contract: float16 and bfloat16 kernels may store intermediates in that dtype but
accumulate sums in float32; float32 and float64 kernels stay in their dtype; any
summation order is allowed; under precision="tf32", matmul and convolution operands may
be rounded or truncated to TF32.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
HALVES = (F16, BF16)

# Faults that keep the mathematics and lose precision. Every other fault is a bug.
PRECISION_FAULTS = {
    "undeclared-tf32": "tf32",
    "bfloat16-operands": "bfloat16",
    "float16-accumulator": "float16",
    "bfloat16-accumulator": "bfloat16",
    "float32-accumulator": "float32",
    "float16-intermediate": "float16",
    "bfloat16-intermediate": "bfloat16",
    "float32-intermediate": "float32",
    "float32-epilogue": "float32",
    "float32-constant": "float32",
}


def to_tf32(x, mode):
    bits = x.contiguous().view(torch.int32)
    return ((bits + (0x1000 if mode == "round" else 0)) & ~0x1FFF).view(F32)


def rounded(x, dtype):
    return x.to(dtype).to(x.dtype)


def running_sum(x):
    """Strictly left to right in x's dtype (torch.cumsum would widen float32)."""
    return torch.from_numpy(np.add.accumulate(x.contiguous().numpy(), axis=-1))


def tree_sum(x):
    while x.shape[-1] > 1:
        x = F.pad(x, (0, x.shape[-1] % 2))
        x = x[..., 0::2] + x[..., 1::2]
    return x[..., 0]


def blocks(x, width):
    """Cut the last dimension into blocks, padding the last block with zeros."""
    return F.pad(x, (0, -x.shape[-1] % width)).unflatten(-1, (-1, width))


@dataclass(frozen=True)
class Machine:
    """One kernel's arithmetic. Values are kept in float32, unless they are float64."""

    dtype: torch.dtype
    order: str = "library"  # library | serial | pairwise | split | shuffled
    fused: bool = True  # if not, every intermediate is stored in the dtype
    fast: bool = False  # exp through exp2, approximate rsqrt, multiply by reciprocal
    streaming: bool = False  # online softmax, Welford's variance
    tf32: str | None = None  # round | truncate
    salt: int = 0  # seeds the shuffled order and the error of fast math
    prescale: float = 1.0  # values are rounded times this, so they round differently
    fault: str | None = None

    def has(self, fault):
        return self.fault == fault

    def narrowed(self, place):
        """The dtype that a precision fault gives to this place, if it has one."""
        name, _, where = (self.fault or "").partition("-")
        return getattr(torch, name) if where == place else None

    def load(self, x):
        return x.float() if x.dtype in HALVES else x

    def narrow(self, x):
        """Round to the dtype, as any kernel does to the operand of a matrix unit."""
        if self.dtype not in HALVES:
            return x
        return rounded(x * self.prescale, self.dtype) / self.prescale

    def store(self, x):
        """An intermediate: an unfused kernel writes it to memory in the dtype."""
        return x if self.fused else self.narrow(x)

    def spill(self, x):
        """The intermediate that an `-intermediate` fault keeps in too narrow a type."""
        dtype = self.narrowed("intermediate")
        return rounded(x, dtype) if dtype else self.store(x)

    def constant(self, value):
        return float(np.float32(value)) if self.has("float32-constant") else value

    def approximate(self, y):
        """Spoil a rounded result, as a hardware unit would, to within about 2 ulp."""
        mantissa = torch.frexp(y).mantissa
        ulp = y * (torch.finfo(y.dtype).eps / 2 / mantissa)
        wobble = torch.sin((mantissa.abs() - 0.5) * 12345.678 * (1 + self.salt))
        return y + (1.5 * wobble * ulp).nan_to_num()

    def exp(self, x):
        if self.fast or self.has("float32-constant"):
            return self.approximate(torch.exp2(x * self.constant(math.log2(math.e))))
        return x.exp()

    def erf(self, x):
        """Fast float32 code uses Abramowitz and Stegun's 7.1.26, good to 1.5e-7."""
        if not self.fast or x.dtype == F64:
            return x.erf()
        t, series = self.approximate(1 / (1 + 0.3275911 * x.abs())), 0.0
        for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
            series = (series + term) * t
        return x.sign() * (1 - series * self.exp(-x * x))

    def rsqrt(self, x):
        return self.approximate(x.rsqrt()) if self.fast else 1 / x.sqrt()

    def div(self, x, y):
        return x * (1 / y) if self.fast else x / y

    def permutation(self, n):
        return torch.randperm(n, generator=torch.Generator().manual_seed(self.salt))

    def length(self, n):
        """How many of n terms a reduction visits."""
        return n - (n % 32 or 1) if self.has("dropped-tail") else n

    def sum(self, x, dim=-1):
        """Sum over one dimension, which is kept."""
        x = x.movedim(dim, -1)
        x = x[..., : self.length(x.shape[-1])]
        if dtype := self.narrowed("accumulator"):
            lanes = torch.zeros(*x.shape[:-1], 8, dtype=x.dtype)
            for block in blocks(x, 8).unbind(-2):
                lanes = rounded(lanes + block, dtype)
            total = lanes.sum(-1)
        elif self.order == "serial":
            total = running_sum(x * self.prescale)[..., -1] / self.prescale
        elif self.order == "shuffled":
            total = running_sum(x[..., self.permutation(x.shape[-1])])[..., -1]
        elif self.order == "split":
            parts = running_sum(blocks(x, math.ceil(x.shape[-1] / 8)))[..., -1]
            total = running_sum(parts)[..., -1]
        else:
            total = tree_sum(x) if self.order == "pairwise" else x.sum(-1)
        return total.unsqueeze(-1).movedim(-1, dim)

    def mean(self, x, dim=-1):
        return self.div(self.sum(x, dim), x.shape[dim])

    def moments(self, x):
        """Mean and biased variance of the last dimension: two passes, or Welford's."""
        if not self.streaming or self.fault in ("dropped-tail", *PRECISION_FAULTS):
            mean = self.store(self.mean(x))
            return mean, self.mean(self.store(self.store(x - mean).square()))
        count, mean, squares = 0, 0.0, 0.0
        for block in x.split(max(1, x.shape[-1] // 128), -1):
            size, centre = block.shape[-1], block.mean(-1, keepdim=True)
            delta, count = centre - mean, count + size
            mean = mean + delta * (size / count)
            squares = squares + (block - centre).square().sum(-1, keepdim=True)
            squares = squares + delta.square() * (size * (count - size) / count)
        return mean, squares / count

    def operand(self, x):
        if dtype := self.narrowed("operands"):
            return rounded(x, dtype)
        mode = "round" if self.has("undeclared-tf32") else self.tf32
        return to_tf32(x * self.prescale, mode) / self.prescale if mode else x

    def matmul(self, a, b):
        depth = self.length(a.shape[-1])
        a, b = self.operand(a[..., :depth]), self.operand(b[..., :depth, :])
        a, accumulator = a * self.prescale, self.narrowed("accumulator")
        if accumulator:
            step = 16  # a matrix unit rounds its accumulator once per instruction
        elif self.order in ("serial", "shuffled"):
            step = 1
        else:
            step = math.ceil(depth / {"library": 1, "split": 4, "pairwise": 32}[self.order])
        pairs = list(zip(a.split(step, -1), b.split(step, -2), strict=True))
        if self.order == "shuffled":
            pairs = [pairs[i] for i in self.permutation(len(pairs)).tolist()]
        parts = (left * right if step == 1 else left @ right for left, right in pairs)
        if self.order == "pairwise" and not accumulator:
            parts = [tree_sum(torch.stack(list(parts), -1))]
        total = 0.0
        for part in parts:
            total = rounded(total + part, accumulator) if accumulator else total + part
        return total / self.prescale

    def write(self, out):
        """The last store, where some bugs need no knowledge of the op."""
        out = out.contiguous().clone()
        rows = out.view(-1, out.shape[-1] if out.ndim else 1)
        if self.has("one-wrong-element"):
            out.view(-1)[out.numel() * 5 // 7] *= 1.25
        elif self.has("last-row-unwritten"):
            rows[-1] = 0
        elif self.has("last-column-unwritten"):
            rows[:, -1] = 0
        elif self.has("small-outputs-flushed"):
            out[out.abs() < 1e-6] = 0
        elif self.has("all-zero"):
            out.zero_()
        return out


def machines(dtype, precision):
    """The correct ways to do the arithmetic, by name."""
    base = Machine(dtype)
    pool = {
        "serial": replace(base, order="serial"),
        "pairwise": replace(base, order="pairwise"),
        "split-fast": replace(base, order="split", fast=True),
        "shuffled": replace(base, order="shuffled"),
        "streaming-fast": replace(base, streaming=True, fast=True),
    }
    if dtype in HALVES:
        pool["unfused"] = replace(base, fused=False)
        pool["unfused-fast"] = replace(base, order="split", fused=False, fast=True)
    if precision == "tf32":
        pool["tf32-rounded"] = replace(base, tf32="round")
        pool["tf32-truncated"] = replace(base, tf32="truncate", order="split")
    return pool


def witness_machines(dtype, precision):
    """More draws of the noisiest correct arithmetic. They only widen the yardstick."""
    return {
        f"witness-{salt}": Machine(
            dtype,
            order="library" if precision else "shuffled" if salt <= 6 else "serial",
            fused=False,
            fast=salt % 2 == 1,
            streaming=salt % 3 == 0,
            tf32="truncate" if precision else None,
            salt=salt,
            prescale=1 - 0.047 * salt,
        )
        for salt in range(1, 11)
    }
