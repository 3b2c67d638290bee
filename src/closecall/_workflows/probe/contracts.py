"""The tightest contract that allows what a probe has found."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._analysis.pipeline import Assessment, Policy
from ..._analysis.problem import Problem
from ..._core.formats import BFLOAT16, BFLOAT16X3, FLOAT16, FLOAT32, FLOAT64, TF32, TF32X3, Format
from ..._core.matrix_units import ARCHITECTURES, MatrixUnit
from ..._precision import Precision, PrecisionSpec, loosest
from ..._program.capture.isolation import Call
from .arithmetic import Arithmetic
from .subject import Subject

_CUTS = (FLOAT32, TF32X3, BFLOAT16X3, TF32, FLOAT16, BFLOAT16)
_ACCUMULATORS = (FLOAT32, FLOAT16, BFLOAT16)


def fitting_contract(found: Arithmetic) -> Precision | None:
    """It is tried on random inputs too, since designed ones show only what they are made for."""
    return next((each for each in _candidates(found) if _passes(found.subject, each)), None)


def _candidates(found: Arithmetic) -> Iterator[Precision]:
    measured = loosest(_for_operands(found), _for_sums(found))
    yield measured
    if found.rounding is None:
        kinds = (
            ["sum"]
            if found.subject.op == "sum"
            else ["float32", "tf32", "float16", "bfloat16", "float8"]
        )
        truncating = (Precision(matrix_unit=f"{kind}:toward-zero") for kind in kinds)
        yield from (loosest(measured, each) for each in truncating)
    if found.sum_bits is None or found.order is None:
        yield from (loosest(measured, Precision(accumulator=f.name)) for f in _ACCUMULATORS)


def _no_finer_than(format: Format, choices: Sequence[Format]) -> str | None:
    coarser = (each for each in choices if each.fraction_bits <= format.fraction_bits)
    return format.name if format in choices else next((each.name for each in coarser), None)


def _for_operands(found: Arithmetic) -> Precision:
    subject, unit = found.subject, found.unit
    # A unit that flushes does so in float32, and in its own operands.
    by_unit = unit is not None and unit.flushes
    is_own_range = subject.result_format.tiny > FLOAT32.tiny
    flushes = (found.flushes_operands and not by_unit) or (
        found.flushes_results and (is_own_range or not by_unit)
    )
    contract = Precision(flush_to_zero=bool(flushes))
    if found.operands is None or found.operands == subject.format:
        return contract
    if subject.op == "sum":
        return replace(contract, accumulator=_no_finer_than(found.operands, _ACCUMULATORS))
    cut = _no_finer_than(found.operands, _CUTS)
    if subject.op == "convolution":
        return replace(contract, conv_operands=cut)
    return replace(contract, matmul_operands=cut, conv_operands=cut if cut == TF32.name else None)


def _for_sums(found: Arithmetic) -> Precision:
    subject, unit = found.subject, found.unit
    bits = found.partial_sum_bits or found.sum_bits
    due = (FLOAT64 if subject.format is FLOAT64 else FLOAT32).fraction_bits
    units = [unit] if unit and (found.architectures or not _is_plain(unit)) else []
    if unit and found.partial_sum_bits and found.order and subject.op != "sum":
        block = found.order.run or unit.block
        units.append(MatrixUnit(unit.operands, block, sum_bits=found.partial_sum_bits))
    contract = Precision(matrix_unit="+".join(map(str, units)))
    if bits and bits < due and (subject.op == "sum" or not units):
        narrow = _no_finer_than(replace(FLOAT32, fraction_bits=bits), _ACCUMULATORS)
        is_rounded = unit is None or unit.rounding == "nearest"
        return replace(Precision() if is_rounded else contract, accumulator=narrow)
    return contract


def _is_plain(unit: MatrixUnit) -> bool:
    """Float32 additions to nearest, which every contract allows in any order."""
    return replace(unit, block=1, adder="fused") == MatrixUnit(unit.operands)


def _only_flushes(unit: MatrixUnit) -> bool:
    return _is_plain(replace(unit, flushes=False))


def _passes(subject: Subject, contract: Precision) -> bool:
    def reference(a: Tensor, b: Tensor) -> Tensor:
        wide = torch.float64 if subject.dtype == torch.float64 else torch.float32
        a, b = a.to(wide), b.to(wide)
        if subject.op == "convolution":
            return F.conv1d(b[None], a[..., None])[0].to(subject.result_dtype)
        return (a.sum(1, True) if subject.op == "sum" else a @ b).to(subject.result_dtype)

    for draw in (torch.randn, torch.rand):
        a, b = subject.random(draw)
        call = Call(reference, (a.to(subject.dtype), b.to(subject.dtype)), {}, 0)
        problem = Problem.of(call, subject.run(a, b), PrecisionSpec(contract))
        if not Assessment(problem, Policy(search_subthreshold=False)).is_within_bound:
            return False
    return True


def joint_contract(
    found: Sequence[tuple[Arithmetic, Precision]], own_architecture: str | None = None
) -> Precision:
    """By an architecture's name, if only that one has all these units; or the device's own has."""
    contract = loosest(Precision(), *(each for _, each in found))
    written = contract.matrix_unit.split("+") if contract.matrix_unit else []
    known = {str(each.unit) for each, _ in found if each.architectures}
    if contract.flush_to_zero:  # which has all that such a unit adds
        spare = {str(each.unit) for each, _ in found if each.unit and _only_flushes(each.unit)}
        written = [each for each in written if each not in spare - known]
        contract = replace(contract, matrix_unit="+".join(written))
    names = [name for name, units in ARCHITECTURES.items() if known <= set(map(str, units))]
    names = [own_architecture] if own_architecture and own_architecture in names else names
    if not known or len(names) != 1:
        return contract
    return replace(contract, matrix_unit="+".join([*names, *(set(written) - known)]))
