"""The gradients of each module's own code, under the same random weights in both models.

Autograd is cut at each edge, so a call's graph ends with the call and no error is inherited.
"""

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._core.errors import describe
from ...._core.tree import Path
from ...._program import compat
from ...._program.backward import vjp_or_none
from ...._program.ir import Value
from .calls import ROOT, Edge, ModuleCall, Run
from .following import EdgeValue, TeacherForcing, unseen

_EXITS = ("numpy", "__array__", "__dlpack__", "data_ptr", "tolist")


class _Start(torch.autograd.Function):
    """A copy whose gradient is handed over as soon as it is known, and not kept."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor, take: Callable[[Tensor], None]) -> Tensor:
        ctx.take = take
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.take(gradient)
        return None, None, None


class _End(torch.autograd.Function):
    """A number whose backward draws a tensor's weights only once they are needed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        ctx.draw = draw
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.draw(), None


class _InferenceKernelWatcher(TorchFunctionMode):
    """Sees data leave PyTorch with no autograd.Function around it: a kernel for inference."""

    def __init__(self, note: Callable[[], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", None) in _EXITS and args[0].is_floating_point():
            # Only a Function's forward and inference mode switch forward-mode gradients off.
            if compat.is_forward_grad_enabled() or torch.is_inference_mode_enabled():
                self._note()
            args = (args[0].detach(), *args[1:])
        return function(*args, **(kwargs or {}))


class Differentiator(TeacherForcing):
    """Its listener gets gradients. Their paths end in the point or the weight they belong to."""

    def run(self, wanted: Collection[ModuleCall] = ()) -> None:
        """Only the `wanted` calls are differentiated."""
        self._wanted = wanted
        self.skipped: dict[ModuleCall, str] = {}  # calls that have no backward, and why
        self._ends: dict[ModuleCall, list[Tensor]] = {}
        self._stack = [ROOT]
        self._weights = {id(tensor): name for name, tensor in self.model.weights.items()}
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.model.run(self._intercept, self.recorder, grad=True)

    def _inside(
        self, call: ModuleCall, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        exits = _InferenceKernelWatcher(partial(self._skip, "it runs a kernel outside autograd"))
        with self._within(call), exits if call == ROOT else nullcontext():
            return run(args, kwargs)

    @contextmanager
    def _within(self, call: ModuleCall) -> Iterator[None]:
        self._stack.append(call)
        try:
            yield
        finally:
            self._stack.pop()

    def _skip(self, reason: str) -> None:
        if not compat.is_in_backward():
            self.skipped.setdefault(self._stack[-1], reason)

    def _hear(self, at_edge: EdgeValue) -> None:
        """The forward pass has been heard already."""

    def _cross(self, tensors: dict[Edge, Tensor]) -> dict[Path, Tensor]:
        changes = super()._cross(tensors)
        self._skip_if_detached([t for p, t in tensors.items() if p[:2] == (ROOT, "output")])
        for edge, tensor in tensors.items():
            stored = self.pairing.stored(edge)
            is_float = tensor.is_floating_point() or tensor.is_complex()
            if not is_float or stored is None or stored.shape != tensor.shape:
                continue
            if edge[:2] == (ROOT, "output") and edge.path not in self.pairing.reference.results:
                continue  # in a cache, which nobody differentiates
            owner = self.pairing.owner(edge)
            if not torch.is_grad_enabled() or tensor.is_inference():
                self.skipped.setdefault(owner, "it runs with gradients switched off")
                continue
            if tensor.requires_grad and (edge.call, edge.role) != (ROOT, "input"):
                draw = partial(self._draw, edge, stored.shape, tensor.dtype, tensor.device)
                end = _End.apply(tensor, draw)  # type: ignore[no-untyped-call]
                self._ends.setdefault(owner, []).append(end)
            if (edge.call, edge.role) != (ROOT, "output"):
                values = changes.get(edge.path, tensor).detach()
                take = partial(self._take, (*edge.call, edge.role, *edge.path))
                changes[edge.path] = _Start.apply(self._anchor, values, take)  # type: ignore[no-untyped-call]
        return changes

    def _skip_if_detached(self, results: list[Tensor]) -> None:
        """As by `lambda x: model(x).detach().cpu()`, which is no fault of the model's."""
        is_function = not isinstance(self.model.call.function, torch.nn.Module)
        has_floats = any(each.is_floating_point() for each in results)
        if is_function and has_floats and not any(each.requires_grad for each in results):
            self.skipped.setdefault(ROOT, "its result is detached")

    def _draw(self, edge: Edge, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        with unseen():
            seed = self.model.call.seed ^ zlib.crc32(repr(edge).encode())
            generator = torch.Generator().manual_seed(seed)
            wide = torch.complex64 if dtype.is_complex else torch.float32
            weights = torch.randn(shape, generator=generator, dtype=wide, device="cpu")
            weights = weights.to(dtype).to(device)
            if self.recorder:  # as a copy, since a recorder never lets go of what it adopts
                self.recorder.memory.write(weights, Value.leaf(weights.clone(), "input"))
            return weights

    def _take(self, path: Path, gradient: Tensor) -> None:
        with unseen():
            gradient = gradient.to_dense()
            value = self.recorder.memory.read(gradient) if self.recorder else None
            self.listen(EdgeValue(Edge(self._stack[-1], "gradient", path), gradient, value, None))
            if self.recorder:
                self.recorder.memory.prune()

    def _leave(self, call: ModuleCall) -> None:
        if (ends := self._ends.pop(call, None)) and call in self._wanted:
            weights = [each for each in _leaves(ends) if id(each) in self._weights]
            with self._within(call), torch.autograd.set_multithreading_enabled(False):
                try:
                    # Tensors that went round an edge, as through a cache, need the graph again.
                    found = vjp_or_none(
                        [(end, None) for end in ends], [*weights, self._anchor], retain_graph=True
                    )
                except Exception as error:  # noqa: BLE001 - a kernel may refuse in any way
                    self.skipped.setdefault(call, f"its backward raised {describe(error)}")
                    found = ()
                for weight, gradient in zip(weights, found, strict=False):
                    if gradient is not None:
                        self._take((self._weights[id(weight)],), gradient)
        super()._leave(call)


def _leaves(ends: list[Tensor]) -> list[Tensor]:
    seen: dict[Any, None] = {}
    pending = [end.grad_fn for end in ends]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
