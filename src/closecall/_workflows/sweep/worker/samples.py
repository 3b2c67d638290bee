"""OpInfo's samples and the large ones, each as a function from tensors to tensors.

They are made on the CPU, so that every device and every worker gets the same numbers.
"""

import math
import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...._core.errors import InputError, describe
from ...._core.tree import substitute
from ...._program import compat
from ...._program.backward import Cotangents
from ...._program.capture.isolation import Call, isolated, seed_generators
from ...gradients.binding import dense
from ..plan import SampleId
from .large_samples import large_samples

opinfo = compat.op_infos()
_OPS: dict[str, Any] = {op.full_name: op for op in opinfo.op_db}
_UNINITIALISED = ("empty", "empty_like", "empty_permuted", "empty_strided")
_MAX_ARGUMENTS = 160  # Budget: characters, to fit a report


def _unseeded(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


# Every call here is seeded from outside, and compilers cannot trace OpInfo's own way.
opinfo.wrapper_set_seed = _unseeded


@dataclass(frozen=True)
class OpSample:
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int
    # For a backward pass: the part of the output that has a gradient, free of arbitrary signs.
    defined_part: Callable[[Any], Any] | None = None
    # Keeps the arguments where the gradient is defined: a symmetric matrix stays symmetric.
    wrapper: Callable[..., Any] | None = None

    @property
    def for_differences(self) -> "OpSample":
        return replace(self, op=partial(self.wrapper, self.op)) if self.wrapper else self

    def call(self, device: torch.device | None = None) -> Call:
        """What is not a tensor is fixed in the function, as compilers want."""
        leaves, nesting = compat.tree_flatten((self.args, self.kwargs))
        tensors = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))
        fixed = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if device is not None:
            fixed = [device if _names_the_cpu(leaf) else leaf for leaf in fixed]
        op, part = self.op, self.defined_part

        def function(*given: Tensor) -> Any:
            rest = iter(given)
            filled = [next(rest) if leaf is Tensor else leaf for leaf in fixed]
            args, kwargs = compat.tree_unflatten(filled, nesting)
            result = op(*args, **kwargs)
            outputs = _tensors(part(result) if part else result)
            return outputs[0] if len(outputs) == 1 else outputs

        return Call(function, tensors, {}, self.seed)

    def on(self, tensors: Sequence[Tensor]) -> "OpSample":
        """With these in place of its own."""
        rest = iter(tensors)
        args, kwargs = substitute((self.args, self.kwargs), Tensor, lambda _: next(rest))
        return replace(self, args=args, kwargs=kwargs)

    def __str__(self) -> str:
        named = (f"{name}={_brief(value)}" for name, value in self.kwargs.items())
        text = ", ".join([*map(_brief, self.args), *named])
        return text if len(text) <= _MAX_ARGUMENTS else text[: _MAX_ARGUMENTS - 3] + "..."


def _names_the_cpu(leaf: Any) -> bool:
    return isinstance(leaf, str | torch.device) and str(leaf) == "cpu"


def _tensors(result: Any) -> tuple[Tensor, ...]:
    if isinstance(result, list | tuple):
        return tuple(tensor for each in result for tensor in _tensors(each))
    if isinstance(result, Tensor):
        return (dense(result) if result.requires_grad else result,)
    if isinstance(result, float | complex):
        wide = torch.float64 if isinstance(result, float) else torch.complex128
        return (torch.tensor(result, dtype=wide),)
    return (torch.tensor(result),) if isinstance(result, int) else ()


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)


def names() -> dict[str, str]:
    return {full: op.name for full, op in _OPS.items()}


def listing(
    device: torch.device, name: str, dtypes: Sequence[str], gradients: bool, count: int | None
) -> list[SampleId]:
    """`count` of OpInfo's samples, one from each equal part of its list; and the large ones."""
    found = []
    for dtype in dtypes:
        for backward in (False, True)[: 1 + gradients]:
            if not _has(_OPS[name], getattr(torch, dtype), backward, device):
                continue
            size = len(_own_samples(name, dtype, backward))
            parts = min(count or size, size)
            chooser = random.Random(_seed(name, dtype))
            ends = [size * part // parts for part in range(parts + 1)] if parts else []
            chosen = [str(chooser.randrange(a, b)) for a, b in pairwise(ends)]
            chosen += large_samples(name, getattr(torch, dtype))
            found += [SampleId(name, dtype, sample, backward) for sample in chosen]
    return found


def _has(op: Any, dtype: torch.dtype, backward: bool, device: torch.device) -> bool:
    """The CPU must have it too, since the reference runs there."""
    if backward and not op.supports_autograd:
        return False
    dtypes_on = op.supported_backward_dtypes if backward else op.supported_dtypes
    return all(dtype in dtypes_on(kind) for kind in ("cpu", device.type))


def _seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


@lru_cache(maxsize=8)
def _own_samples(name: str, dtype: str, backward: bool) -> list[Any]:
    seed_generators(_seed(name, dtype))
    try:
        return list(
            _OPS[name].sample_inputs("cpu", getattr(torch, dtype), backward, set_seed=False)
        )
    except Exception as error:
        raise InputError(f"OpInfo cannot make them in {dtype} ({describe(error)})") from error


def make(which: SampleId) -> OpSample:
    op, seed, dtype = _OPS[which.op], _seed(*which), getattr(torch, which.dtype)
    if which.sample.isdigit():
        given = _own_samples(which.op, which.dtype, which.backward)[int(which.sample)]
        part = given.output_process_fn_grad if which.backward else None
        args = (given.input, *given.args)
        return OpSample(op.op, args, dict(given.kwargs), seed, part, op.gradcheck_wrapper)
    seed_generators(seed)
    args, kwargs = large_samples(which.op, dtype)[which.sample](which.backward)
    return OpSample(op.op, args, kwargs, seed)


def is_uninitialised(name: str, sample: OpSample) -> bool:
    if name in ("resize_", "resize_as_"):
        tensor, like = sample.args[:2]
        return bool(math.prod(getattr(like, "shape", like)) > tensor.numel())
    return name.removeprefix("new_") in _UNINITIALISED


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)


def draw_cotangents(forward: Call) -> Cotangents:
    """For each output that has a gradient. Of one sign, so that the backward's sums grow too."""
    with isolated(forward) as (args, _):
        outputs = enumerate(as_tuple(forward.function(*args)))
        return {i: _drawn(output) for i, output in outputs if output.requires_grad}


def _drawn(like: Tensor) -> Tensor:
    wide = torch.complex128 if like.is_complex() else torch.float64
    return (torch.rand(like.shape, dtype=wide) + 0.5).to(like.dtype)
