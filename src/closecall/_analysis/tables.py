"""Tables that one program stores and the other works out, such as rotary sines and cosines.

Each side rounds them in its own way, and then no later step of one equals any of the other.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._core.formats import Format
from .._program.execute import evaluate
from .._program.ir import Program, Value
from .._program.tensors import torch_dtype

# Calibrated: larger magnitudes stand for infinity, as finfo.min does in a mask.
HUGE = 1e30
# Calibrated: float32 tables of sines and cosines differ by less, up to a few dozen positions.
_TABLE_GAP = 2**-18
# Budget: larger constants are weights, and take too long to sort.
_MAX_TABLE = 2**20

Fixed = Mapping[Value, Tensor]  # what to use in the place of some values


def from_data(program: Program) -> set[Value]:
    """What depends on a float argument or a parameter. The rest are tables, masks and indices."""
    found = {leaf for leaf in program.leaves if leaf.is_float and leaf.role == "input"}
    for node in program.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.results)
    return found


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.double()


def tables_alike(programs: Sequence[Program], working: Format) -> list[Fixed] | None:
    """Each program's tables in that format, with entries that are nearly equal made equal."""
    tables = list(map(_tables, programs))
    if not all(tables):
        return None

    def rounded(table: Tensor) -> Tensor:
        return as_real(table).to(torch_dtype(working)).double().abs().contiguous()

    sizes = torch.cat([rounded(t).flatten() for side in tables for t in side.values()])
    sizes = torch.cat([sizes.new_zeros(1), sizes[sizes < HUGE]]).unique()
    gaps = sizes.diff(prepend=sizes.new_full((1,), -math.inf))
    firsts = sizes[gaps > _TABLE_GAP * sizes.clamp(min=1)]

    def alike(table: Tensor) -> Tensor:
        size, real = rounded(table), as_real(table)
        first = firsts[torch.searchsorted(firsts, size, right=True) - 1]
        new = torch.where(size < HUGE, first.copysign(real), real)
        return torch.view_as_complex(new.contiguous()) if table.is_complex() else new

    return [{value: alike(table) for value, table in side.items()} for side in tables]


def have_same_entries(first: Fixed, second: Fixed) -> bool:
    """In any order, and repeated any number of times. Masks and padding do not count."""

    def counted(tables: Fixed) -> tuple[Tensor, Tensor]:
        sizes = torch.cat([as_real(each).abs().flatten() for each in tables.values()])
        entries, counts = sizes[(sizes > 0) & (sizes < HUGE)].unique(return_counts=True)
        return entries, counts

    (own, times), (theirs, their_times) = counted(first), counted(second)
    return own.equal(theirs) and (times * their_times.sum()).equal(their_times * times.sum())


def _tables(program: Program) -> dict[Value, Tensor]:
    """As they are where they meet the data."""
    data = from_data(program)
    used = [
        value
        for value, nodes in program.consumers.items()
        if value.is_float
        and value not in data
        and 1 < value.size <= _MAX_TABLE
        and any(not data.isdisjoint(node.inputs) for node in nodes)
    ]
    return dict(zip(used, evaluate(Program(used)), strict=True))
