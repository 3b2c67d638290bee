"""Probe a user's function, or PyTorch's own kernels on a device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.errors import InputError, describe
from ..._core.formats import BFLOAT16X3, TF32X3, dtype_name, format_of
from ..._core.progress import Progress
from ..._precision import Precision, as_text
from ..._program.settings import architecture
from .arithmetic import Arithmetic, examine
from .contracts import fitting_contract, joint_contract
from .subject import Shape, Subject, ops_of

UNKNOWN = "unknown"
_DEVICE_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz")


@dataclass
class ProbeReport:
    """As its JSON has it."""

    contract: str | None = None
    probes: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)


def probe_function(
    function: Callable[..., Any], dtypes: Sequence[str], device: str, shape: Shape
) -> ProbeReport:
    where, ops = _device_named(device), ops_of(function)
    named = [_dtype_named(name) for name in dtypes or ["float32"]]
    return _report([Subject.of(ops, function, dtype, where, shape) for dtype in named], None)


def probe_device(device: str, dtypes: Sequence[str], shape: Shape) -> ProbeReport:
    """Under PyTorch's present flags. A dtype that the device lacks is skipped, unless asked for."""
    where, subjects, skipped = _device_named(device), [], []
    for dtype in [_dtype_named(name) for name in dtypes or _DEVICE_DTYPES]:
        for op, function in _kernels(dtype):
            try:
                subjects.append(Subject.of([op], function, dtype, where, shape))
            except InputError as error:
                if dtypes and op == "matmul":
                    raise InputError(f"PyTorch's matmul on {device}: {error}") from error
                skipped.append({"op": op, "dtype": dtype_name(dtype), "reason": str(error)})
    if not subjects:
        raise InputError(f"PyTorch's matmul on {device}: {skipped[0]['reason']}")
    report = _report(subjects, architecture(where))
    report.skipped = skipped
    return report


def _kernels(dtype: torch.dtype) -> Iterator[tuple[str, Callable[..., Tensor]]]:
    yield "matmul", _scaled_mm if dtype.itemsize == 1 else torch.mm
    if dtype == torch.float32:  # libraries have a switch for each
        yield "convolution", lambda a, b: F.conv2d(b[None, :, None], a[..., None, None])[0, :, 0]
        yield "sum", lambda x: x.sum(-1)


def _scaled_mm(a: Tensor, b: Tensor) -> Tensor:
    one = torch.ones((), dtype=torch.float32, device=a.device)
    by_columns = b.T.contiguous().T
    product: Tensor = torch.ops.aten._scaled_mm(a, by_columns, one, one, out_dtype=torch.float32)  # noqa: SLF001
    return product


def _device_named(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1).to(device).cpu()
    except Exception as error:
        raise InputError(f"the device {name!r} cannot be used ({describe(error)})") from error
    return device


def _dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    format = format_of(dtype) if isinstance(dtype, torch.dtype) else None
    if (
        not (isinstance(dtype, torch.dtype) and format and format.fraction_bits > 1)
        or dtype.is_complex
    ):
        raise InputError(
            f"--dtype cannot be {name!r}; it takes float64, float32, float16, bfloat16 and float8"
            " types such as float8_e4m3fn"
        )
    return dtype


def _report(subjects: list[Subject], own_architecture: str | None) -> ProbeReport:
    found: list[tuple[Arithmetic, Precision | None]] = []
    for subject in subjects:
        with Progress(f"probing the {subject.op} of {dtype_name(subject.dtype)}"):
            arithmetic = examine(subject)
            found.append((arithmetic, fitting_contract(arithmetic)))
    fitted = [(arithmetic, contract) for arithmetic, contract in found if contract]
    joint = as_text(joint_contract(fitted, own_architecture)) if len(fitted) == len(found) else None
    return ProbeReport(joint, [_row(*each) for each in found])


def _row(found: Arithmetic, contract: Precision | None) -> dict[str, Any]:
    """None is for what does not apply."""
    subject, order, format = found.subject, found.order, found.operands
    is_cut = format not in (subject.format, TF32X3, BFLOAT16X3)
    rounding = {True: "toward-zero", False: "nearest", None: UNKNOWN}[found.truncates_operands]
    subnormals = {True: "flushed", False: "kept", None: UNKNOWN}
    return {
        "op": subject.op,
        "dtype": dtype_name(subject.dtype),
        "result_dtype": dtype_name(subject.result_dtype),
        "operands": format.name if format else UNKNOWN,
        "operand_rounding": rounding if is_cut else None,
        "accumulator_bits": UNKNOWN if found.sum_bits is None else found.sum_bits,
        "visible_bits": found.visible_bits,
        "partial_sum_bits": found.partial_sum_bits,
        "rounding": found.rounding or UNKNOWN,
        "block": (order and order.block) or UNKNOWN,
        "term_bits": found.term_bits if order and order.block else UNKNOWN,
        "subnormal_operands": subnormals[found.flushes_operands],
        "subnormal_results": subnormals[found.flushes_results],
        "order": order.kind if order else UNKNOWN if found.is_repeatable else "varies",
        "lanes": order and order.lanes,
        "run": order and order.run,
        "reversed": order and order.is_reversed,
        "reproduced": found.is_reproduced,
        "architectures": found.architectures,
        "contract": as_text(joint_contract([(found, contract)])) if contract else None,
    }
