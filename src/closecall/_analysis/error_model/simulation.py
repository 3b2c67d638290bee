"""A matrix unit, bit for bit. In NumPy, since the work is a long chain of small steps."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._arrays.convert import Array
from ..._core.formats import FLOAT32, Format
from ..._core.matrix_units import MatrixUnit
from .noise import round_to

# Cited: the exponent field of IEEE 754's binary64.
_EXPONENT_BITS = 0x7FF0_0000_0000_0000
# Derived: under any product of two float32 values, so that a block of zeros has a spacing too.
_NO_EXPONENT = 2.0**-400
# Cited: CDNA3 keeps this many fraction bits of a sum until its last rounding (microsoft/MMA-Sim).
_STAGED_BITS = 31
# Budget: one step takes as long as this many products do.
_STEP_WORK = 4000
_ROUND = {"nearest": np.rint, "toward-zero": np.trunc, "down": np.floor, "up": np.ceil}


def simulate(
    unit: MatrixUnit, a: Tensor, b: Tensor, format: Format, run: int | None = None, passes: int = 1
) -> Tensor:
    """`a @ b` in float64, for operands in `format`, to which they are truncated.

    After each `run` terms the unit starts afresh, and the runs are added in float32, as split-K
    and promotion do. With three `passes`, each operand is a high and a low part in `format`.
    """
    depth = a.shape[-1]
    run = _whole_blocks(min(run or depth, depth), unit)
    lefts, rights = (_parts(x.double(), format, passes) for x in (a.mT, b))
    left, right = (
        np.stack([_in_blocks(x, run, unit.block) for x in parts], 1)
        for parts in (lefts, rights[1::-1] + rights[2:])
    )
    with np.errstate(all="ignore"):
        total = np.zeros(())
        for products, exponents in _blocks(unit, left, right, format):
            total = _add(unit, total, products, exponents)
        return torch.from_numpy(np.add.accumulate(total.astype(np.float32))[-1]).double()


def simulation_work(unit: MatrixUnit, results: int, depth: int, run: int | None = None) -> int:
    return results * depth + _STEP_WORK * min(run or depth, depth) // unit.block


def _whole_blocks(count: int, unit: MatrixUnit) -> int:
    return max(-(-count // unit.block), 1) * unit.block


def _parts(x: Tensor, format: Format, passes: int) -> list[Tensor]:
    high = round_to(x, format, toward_zero=True)
    return [high] if passes == 1 else [round_to(x - high, format), high, high]


def _in_blocks(x: Tensor, run: int, block: int) -> Array:
    """From (..., depth, lines) to (steps, block, runs, ..., lines)."""
    terms = np.moveaxis(x.numpy(), -2, 0)
    terms = np.concatenate([terms, np.zeros((-len(terms) % run, *terms.shape[1:]))])
    return np.moveaxis(terms.reshape(-1, run // block, block, *terms.shape[1:]), 0, 2)


def _blocks(
    unit: MatrixUnit, left: Array, right: Array, format: Format
) -> Iterator[tuple[Array, Array]]:
    """The products of each step, and two to the sum of their operands' exponents."""
    left, right = (x.reshape(-1, *x.shape[2:]) for x in (left, right))
    if unit.flushes:
        left, right = _flushed(left, format), _flushed(right, format)
    left, right = left[..., None], right[..., None, :]
    for x, y, p, q in zip(left, right, _power(left, format), _power(right, format), strict=True):
        yield x * y, p * q


def _power(x: Array, format: Format) -> Array:
    """Two to the exponent with which each value is stored; nothing for zeros."""
    power = (x.view(np.int64) & _EXPONENT_BITS).view(np.float64)
    return np.where(x == 0, 0.0, np.clip(power, format.tiny, format.largest))


def _flushed(x: Array, format: Format) -> Array:
    return np.where(np.abs(x) < format.tiny, 0.0, x)


def _rounded(unit: MatrixUnit, x: Array) -> Array:
    format = unit.accumulator
    x = _on_grid(x, _power(x, format), unit.sum_bits, unit.rounding)
    x = np.where(np.abs(x) > format.largest, x * np.inf, x)
    return _flushed(x, format) if unit.flushes else x


def _on_grid(x: Array, power: Array, bits: int | None, rounding: str) -> Array:
    if bits is None:
        return x
    spacing = np.maximum(power, _NO_EXPONENT) * 2.0**-bits
    steps: Array = _ROUND[rounding](x / spacing)
    steps *= spacing
    return steps


def _add(unit: MatrixUnit, total: Array, products: Array, powers: Array) -> Array:
    if unit.flushes:
        products = _flushed(products, FLOAT32)
    if unit.adder == "pairwise":
        products = _rounded(unit, products)
        while len(products) > 1:
            products = _rounded(unit, products[::2] + products[1::2])
        return _rounded(unit, total + products[0])
    bits, top = unit.term_bits, np.maximum(powers.max(0), _power(total, unit.accumulator))
    if unit.adder == "fused":
        block = _on_grid(products, top, bits, "toward-zero").sum(0)
        return _rounded(unit, block + _on_grid(total, top, bits, "toward-zero"))
    ways = 2 if unit.adder == "even-odd" else 1
    parts = (
        _on_grid(products[at::ways], powers[at::ways].max(0), bits, "toward-zero").sum(0)
        for at in range(ways)
    )
    block = np.sum([_on_grid(part, powers.max(0), bits, "down") for part in parts], 0)
    if ways == 2 and bits:
        total = np.where(_power(total, FLOAT32) < top * 2.0 ** -(bits + 1), 0.0, total)
    total = _on_grid(block, top, _STAGED_BITS + 1, "down") + _on_grid(total, top, bits, "down")
    return _rounded(unit, _on_grid(total, _power(total, FLOAT32), _STAGED_BITS, "down"))
