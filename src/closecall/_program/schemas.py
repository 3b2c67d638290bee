"""What an op's schema says about it."""

from functools import cache
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import sdpa_dense

from .._core.errors import TraceError
from .ir import Op, argument, op_name

_Key = torch._C.DispatchKey

# These update their running statistics in training, and their schemas do not say so.
_SILENT_WRITERS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}


@cache
def _declared_writes(op: Op) -> tuple[str, ...]:
    return tuple(p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write)


def written_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
    names = _declared_writes(op)
    if op_name(op) in _SILENT_WRITERS and argument(op, args, kwargs, "training"):
        names = ("running_mean", "running_var")
    return tuple(name for name in names if argument(op, args, kwargs, name) is not None)


@cache
def pure_variant(op: Op) -> Op | None:
    """The op that returns what this in-place or `out=` op writes."""

    def signature(each: Op) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in each._schema.arguments if not p.is_out]

    writes_only_results = _declared_writes(op) == ("self",) or all(
        p.is_out for p in op._schema.arguments if p.name in _declared_writes(op)
    )
    name = op_name(op)
    pure = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, pure, None) if op.namespace == "aten" else None
    if packet is None or not _declared_writes(op) or not writes_only_results:
        return None
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    pures = (each for each in overloads if not _declared_writes(each))
    return next((each for each in pures if signature(each) == signature(op)), None)


def _has_kernel(op: Op, key: Any) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


@cache
def is_composite(op: Op) -> bool:
    """Whether the op is only ever run as other ops, which `inference_mode` hides from a mode."""
    return _has_kernel(op, _Key.CompositeImplicitAutograd) and not _has_kernel(op, _Key.CPU)


def run_as_parts(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def run_kernel(op: Op, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the op's kernel directly, so that a mode sees the ops inside it."""
    key = getattr(_Key, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def run_higher_order(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An op that takes functions, as the plain ops that it stands for."""
    if op.name() == "cond":
        condition, if_true, if_false, operands = args
        return (if_true if condition else if_false)(*operands)
    if op.name() == "flex_attention":
        return sdpa_dense(*args, **kwargs)
    raise TraceError("it takes functions as arguments", op.name())


@cache
def is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in op.tags


def only_changes_layout(op: Op) -> bool:
    return torch.Tag.inplace_view in op.tags or op_name(op) in (
        "set_",
        "as_strided",
        "record_stream",
    )


def draws_random_numbers(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    switches = (argument(op, args, kwargs, name) for name in ("dropout_p", "train", "training"))
    return all(switch is None or switch for switch in switches)
