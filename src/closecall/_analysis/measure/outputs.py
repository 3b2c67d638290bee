"""Pair the outputs under test with the reference's, and measure them against its program."""

import torch
from torch import Tensor

from ..._arrays.compare.pair import wrong_shape, wrong_structure
from ..._core.finding import Finding
from ..._core.formats import Format, coarsest, dtype_name, format_of
from ..._core.tree import StructureMismatch, align
from ..._precision import Precision
from ..._program.capture.trace import Trace
from ..._program.ir import Node, Program, Source, Value
from ..._program.lower import lower
from ..._program.settings import replaying
from ..error_model.rules import is_primitive
from ..problem import Problem
from .measurement import Measurement
from .sampling import AnalysisConfig

aten = torch.ops.aten


def measure(
    trace: Trace, actual: list[Tensor], own: list[Tensor] | None, contract: Precision
) -> Measurement:
    with replaying():
        program = lower(_with_output_dtypes(trace.program, actual), is_primitive)
        formats = [format_of(value.dtype) for value in program.outputs]
        config = AnalysisConfig.of(program, contract, formats, trace.seed)
        return Measurement.of(program, actual, own, config)


def pair_outputs(problem: Problem) -> list[Tensor] | Finding:
    """In the order of the program's; or why they cannot be compared element by element."""
    try:
        tensors = align(problem.observed, problem.trace.paths)
    except StructureMismatch as mismatch:
        return wrong_structure(str(mismatch))
    paired = []
    for index, (tensor, due) in enumerate(zip(tensors, problem.trace.program.outputs, strict=True)):
        if tuple(tensor.shape) != due.shape:
            return problem.at_output(index, wrong_shape(tensor.shape, due.shape))
        if (same_kind := comparable(tensor, due)) is None:
            return problem.at_output(index, Finding("bug", None, "not_real", firm=True))
        paired.append(same_kind)
    return paired


def wrong_dtype(problem: Problem) -> Finding | None:
    expected = problem.trace.outputs
    for index, pair in enumerate(zip(problem.observed.values(), expected, strict=False)):
        found, wanted = (dtype_name(each.dtype) for each in pair)
        if found != wanted:
            own, due = (format_of(each.dtype) for each in pair)
            is_loss = own and due and own.eps > due.eps
            kind, cause = ("precision-loss", found) if is_loss else ("bug", "dtype")
            finding = Finding(kind, cause, "wrong_dtype", {"found": found, "wanted": wanted}, True)
            return finding.at(output=index if len(expected) > 1 else None)
    return None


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


def _with_output_dtypes(program: Program, actual: list[Tensor]) -> Program:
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
