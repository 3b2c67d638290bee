"""Run a sample on the device and through the back end under test, forward or backward."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.autograd.function import BackwardCFunction

from ..._backends import Backend, backend_named
from ..._errors import InputError, describe
from ..._precision import Request, parse
from ..._tape.isolation import Call, isolated
from ..._tape.tensors import to_tensor
from ..plan import Target
from .backward import Backward, as_tuple
from .samples import Sample

CPU = torch.device("cpu")


class NothingCompiled(NotImplementedError):
    pass


@dataclass(frozen=True)
class UnderTest:
    device: torch.device
    backend: Backend | None
    request: Request

    @classmethod
    def of(cls, target: Target) -> "UnderTest":
        # The back end comes first, since importing it may be what registers the device.
        backend = backend_named(target.backend) if target.backend else None
        return cls(_device_named(target.device), backend, parse(target.precision))

    @property
    def is_plain_cpu(self) -> bool:
        return self.backend is None and self.device == CPU

    @property
    def is_ahead_of_time(self) -> bool:
        """Such a compiler takes a forward graph, and autograd never sees it run."""
        return self.backend is not None and self.backend.name in ("onnxruntime", "iree")

    @property
    def on_plain_cpu(self) -> "UnderTest":
        return replace(self, device=CPU, backend=None)

    @property
    def torch_version(self) -> str:
        return str(torch.__version__)

    @property
    def build(self) -> str:
        """It changes when PyTorch is rebuilt, or the back end's file is edited."""
        files = sorted((Path(torch.__file__).parent / "lib").glob("*torch*"))
        with suppress(TypeError):  # a builtin, or an object
            files += [Path(inspect.getfile(self.backend.compile))] if self.backend else []
        stamps = (f"{file.name}@{file.stat().st_mtime_ns}" for file in files if file.exists())
        return " ".join([self.torch_version, *stamps])

    def run(self, sample: Sample, backward: Backward | None = None) -> list[Tensor]:
        """The outputs or the gradients, on the CPU. Raises whatever the kernel raises."""
        try:
            return self._run(self.moved(sample), backward)
        except Exception as error:
            if self.device == CPU or not re.search("(?i)to be on (the )?cpu", str(error)):
                raise
            return self._run(self.moved(sample, but_for_indices=True), backward)

    def _run(self, call: Call, backward: Backward | None) -> list[Tensor]:
        with self.compiled(call.function) as function, isolated(call) as (args, _):
            outputs = as_tuple(function(*args))
            results = self.gradients(backward, args, outputs) if backward else outputs
            return [to_tensor(each, "its result").clone() for each in results]

    def moved(self, sample: Sample, but_for_indices: bool = False) -> Call:
        if self.device == CPU:
            return sample.call()
        call = sample.call(self.device)
        stay = [
            i > 0 and but_for_indices and not x.is_floating_point() for i, x in enumerate(call.args)
        ]
        pairs = zip(call.args, stay, strict=True)
        return replace(call, args=tuple(x if stays else _to(x, self.device) for x, stays in pairs))

    @contextmanager
    def compiled(self, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        if self.backend is None:
            yield function
            return
        counters.clear()
        with self.backend.running():
            yield self.backend.compile(function)
        if counters["graph_break"] and not counters["stats"]["unique_graphs"]:
            reason = next(iter(counters["graph_break"])).strip().partition("\n")[0]
            raise NothingCompiled(f"torch.compile left it all to eager PyTorch: {reason}")

    def gradients(
        self, backward: Backward, args: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Through the back end as well, for one that acts only while it is being called."""
        if not any(getattr(each, "requires_grad", False) for each in outputs):
            raise RuntimeError("its results do not require grad, although its inputs do")
        incoming = [each.to(outputs[i].device) for i, each in backward.incoming.items()]

        def pull(*given: Tensor) -> tuple[Tensor, ...]:
            return backward.pull(args, outputs, given)

        # Such a node is the back end's own backward, as torch.compile's is.
        is_own = all(isinstance(outputs[i].grad_fn, BackwardCFunction) for i in backward.incoming)
        is_compiled = is_own and counters["stats"]["unique_graphs"]
        return (pull if self.backend is None or is_compiled else self.backend.compile(pull))(
            *incoming
        )

    @cached_property
    def has_backward(self) -> bool:
        x = torch.ones(2, requires_grad=True)
        with suppress(Exception):  # a fault of the probe's own op says nothing of the others
            call = self.moved(Sample(torch.mul, (x, x), {}, 0))
            with self.compiled(call.function) as function:
                return bool(getattr(function(*call.args), "requires_grad", False))
        return False

    @cached_property
    def draws_as_the_cpu(self) -> bool:
        """Otherwise a random op has no answer to compare with."""
        probe = Sample(torch.rand_like, (torch.ones(8),), {}, 0)
        with suppress(Exception):
            return torch.allclose(self.run(probe)[0], self.on_plain_cpu.run(probe)[0], atol=0.01)
        return False

    def is_sound(self) -> bool:
        """After a bad access, some devices fail every later call of the process."""
        try:
            return self.device == CPU or bool(torch.ones(1).to(self.device).cpu() == 1)
        except Exception:  # noqa: BLE001 - a broken device may raise anything
            return False


def _device_named(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1).to(device).cpu()
    except Exception as error:
        raise InputError(
            f"the device {name!r} cannot be used ({describe(error)}). It must be one that"
            " torch.device knows once torch and the back end are imported"
        ) from error
    return CPU if device.type == "cpu" else device


def _to(tensor: Tensor, device: torch.device) -> Tensor:
    """With its strides and offset, which `to` drops from a view with gaps."""
    plain = tensor.detach()
    is_whole = plain.layout != torch.strided or plain.is_conj() or plain.is_neg()
    if is_whole or (plain.is_contiguous() and plain.untyped_storage().nbytes() == plain.nbytes):
        moved = plain.to(device)
    else:
        memory = plain.as_strided([plain.untyped_storage().nbytes() // plain.itemsize], [1], 0)
        moved = memory.to(device).as_strided(plain.shape, plain.stride(), plain.storage_offset())
    return moved.requires_grad_(tensor.requires_grad)
