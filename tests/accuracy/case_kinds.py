"""The kinds of calibration case, and the dtypes and contracts in which they run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from executions import in_float32, library_within

from closecall import Precision

# The interval from which `x` is drawn.
ZERO_MEAN, ONE_SIGNED = (-4, 4), (0.25, 4)
UNIT, ABOVE_ONE, NEAR_ONE = (-0.9, 0.9), (1.5, 8), (0.8, 1.2)


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    contract: Precision = field(default_factory=Precision)
    accumulator: torch.dtype = torch.float32


SETTINGS = {
    "float32": Setting(torch.float32),
    "float16": Setting(torch.float16),
    "bfloat16": Setting(torch.bfloat16),
    # With a float32 accumulator, the rounding of a 16-bit result hides that of the sum.
    "float16_sums": Setting(torch.float16, Precision(accumulator="float16"), torch.float16),
    "tf32": Setting(torch.float32, Precision(matmul_operands="tf32")),
    "toward_zero": Setting(torch.float16, Precision(accumulator_rounding="toward-zero")),
    "narrow_split_k": Setting(torch.float16, Precision(narrow_partial_sums=True)),
}


@dataclass(frozen=True)
class Case:
    reference: Callable
    kernels: tuple = ()
    on: tuple = (ZERO_MEAN,)
    settings: tuple = ("float32", "float16")
    shape: tuple = (32, 64)
    rule_of: str | None = None  # another op, or "fallback", if this one gets that rule
    is_sum: bool = False


def case(reference, *kernels, on=ZERO_MEAN, **options):
    """`kernels` are the other correct ones. `on` is the interval of `x`."""
    return Case(reference, kernels, (on,), **options)


def function(reference, *kernels, ulps=2, **options):
    """A library function. CUDA's elementary ones are mostly within 2 ulp."""
    return case(reference, library_within(ulps, reference), *kernels, **options)


def summed(reference, shape=(64, 256), **options):
    """One affine map of each row of `x`. Its terms are also added up in each summation order."""
    settings = "float32", "bfloat16", "float16_sums"
    return Case(reference, (), (ZERO_MEAN, ONE_SIGNED), settings, shape, is_sum=True, **options)


def scattered(reference, **options):
    """PyTorch adds most of these up in the dtype itself, which only "float16_sums" allows."""
    return summed(lambda x: _unless_bfloat16(reference, x), **options)


def _unless_bfloat16(reference, x):
    return in_float32(reference)(x) if x.dtype is torch.bfloat16 else reference(x)


def matrix_unit(setting, *kernels, reference=torch.mm):
    def on_parts(product):
        return lambda x: product(x[:64], x[64:].T)

    reference, *kernels = map(on_parts, (reference, *kernels))
    return Case(reference, tuple(kernels), (ZERO_MEAN, ONE_SIGNED), (setting,), (80, 256))


def special(reference, **options):
    """A special function, which gets the fallback. CUDA's are within 4 to 11 ulp."""
    return function(reference, ulps=4, rule_of="fallback", **options)


def general(reference, *kernels, **options):
    """Any other op that gets the fallback."""
    return case(reference, *kernels, rule_of="fallback", **options)
