"""Pair the outputs under test with the reference's, and settle the dtype of each."""

import torch
from torch import Tensor

from ..._core.formats import Format, coarsest, format_of
from ..._program.ir import Node, Program, Source, Value

aten = torch.ops.aten


def comparable(actual: Tensor, expected: Value) -> Tensor | None:
    """`actual` as the same kind of number as `expected`. None if it cannot be."""
    if expected.dtype.is_complex:
        return actual if actual.is_complex() else actual.double().to(torch.complex128)
    if actual.is_complex():
        return None if actual.imag.any() else comparable(actual.real, expected)
    if expected.is_float:
        return actual if actual.is_floating_point() else actual.double()
    if actual.is_floating_point():
        actual = actual.double()
    same = actual.to(expected.dtype)
    return same if same.to(actual.dtype).equal(actual) else actual.double()


def with_output_dtypes(program: Program, actual: list[Tensor]) -> Program:
    """A reference may return the wide dtype that it worked in, and the kernel its inputs'."""
    given = [format_of(leaf.dtype) for leaf in program.leaves if leaf.role == "input"]
    narrowest = coarsest(*[each for each in given if each]) if any(given) else None

    def cast(value: Value, tensor: Tensor) -> Value:
        due, found = format_of(value.dtype), format_of(tensor.dtype)
        if not (narrowest and due and found) or not _is_between(narrowest, found, due):
            return value
        node = Node(aten._to_copy.default, (value,), {"dtype": tensor.dtype}, Source("_to_copy"))
        return node.add_output(value.shape, tensor.dtype)

    return Program(list(map(cast, program.outputs, actual)))


def _is_between(narrowest: Format, found: Format, due: Format) -> bool:
    return narrowest.fraction_bits <= found.fraction_bits < due.fraction_bits
