"""Put parts through the back end, and judge each on its own recorded inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...._core.errors import InputError
from ...._core.tree import flatten
from ...._precision import PrecisionSpec
from ...._program.capture.isolation import Call, isolated
from ...._program.tensors import to_tensor
from ...backends import Backend, CompileError
from .assessing import Hearing
from .building import Built, Member, build
from .subgraph import GraphValue, Subgraph

# The tensors in one compile. With the copies that compilers make, a run then takes about 1 GB.
BATCH_BYTES = 2**27


@dataclass
class _Results:
    outputs: list[Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class SubgraphRunner:
    backend: Backend
    precision: PrecisionSpec
    seed: int
    may_run_backward: bool
    has_run_backward: bool = False
    compiles: int = 0
    refused: set[str] = field(default_factory=set)  # ops that the back end cannot run alone

    def hear(self, parts: Sequence[Subgraph], backward: bool = True) -> Iterator[Hearing]:
        """In order. A part that cannot be compiled is left out."""
        batch: list[Subgraph] = []
        for part in filter(len, parts):
            if batch and sum(each.nbytes for each in (*batch, part)) > BATCH_BYTES:
                yield from self._hear_batch(batch, backward)
                batch = []
            batch.append(part)
        if batch:
            yield from self._hear_batch(batch, backward)

    def _hear_batch(self, parts: list[Subgraph], backward: bool) -> Iterator[Hearing]:
        try:
            results = self._run_as_able(parts, backward)
        except CompileError:
            for smaller in _split(parts):
                yield from self._hear_batch(smaller, backward)
            if len(parts) == len(parts[0]) == 1:
                self.refused.add(parts[0].steps[0].source.op)
            return
        for part in parts:
            ran = results.pop(0)
            with suppress(InputError):  # the part does not run outside the model
                hearing = self.judge(part, ran.outputs)
                if ran.gradients and not hearing.fails:
                    behind = self._judge_backward(part, ran.gradients)
                    hearing = (
                        behind
                        if behind.fails or (len(part) == 1 and not behind.verdict)
                        else hearing
                    )
                hearing.was_alone = len(parts) == 1
                yield hearing

    def _run_as_able(self, parts: list[Subgraph], backward: bool) -> list[_Results]:
        if not (backward and self.may_run_backward):
            return self._run(parts, backward=False)
        try:
            return self._run(parts, backward=True)
        except CompileError:
            results = self._run(parts, backward=False)
            self.may_run_backward = self.has_run_backward
            return results

    def outputs_of(self, part: Subgraph) -> list[Tensor]:
        return self._run([part], backward=False)[0].outputs

    def _run(self, parts: list[Subgraph], backward: bool) -> list[_Results]:
        self.compiles += 1
        with self.backend.running(), isolated(Call(build, (), {}, self.seed)):
            built = build(parts)
            with torch.set_grad_enabled(backward):
                returned = self.backend.compile(built.module)(*built.inputs)
            leaves = list(flatten(returned).values())
            if len(leaves) != (due := sum(len(part.outputs) for part in parts)):
                raise ValueError(f"it gave {len(leaves)} outputs where {due} were due")
            rest = iter(leaves)
            grouped = [[next(rest) for _ in part.outputs] for part in parts]
            results = [_Results([to_tensor(x, "its output") for x in each]) for each in grouped]
            if backward and any(member.differentiable for member in built.members):
                self._run_backward(built, grouped, results)
            return results

    def _run_backward(
        self, built: Built, outputs: list[list[Any]], results: list[_Results]
    ) -> None:
        pairs = [pair for each in outputs for pair in _weighted(each, self.seed)]
        if not pairs:
            self.may_run_backward = self.has_run_backward
            return
        wanted = [tensor for member in built.members for tensor in member.differentiable.values()]
        ends, weights = zip(*pairs, strict=True)
        gradients = iter(torch.autograd.grad(ends, wanted, weights, allow_unused=True))
        for member, ran in zip(built.members, results, strict=True):
            for (name, tensor), gradient in zip(
                member.differentiable.items(), gradients, strict=False
            ):
                if gradient is not None:
                    ran.gradients[name] = to_tensor(gradient, "a gradient")
                elif name not in member.weights:  # a back end may work on copies of weights
                    ran.gradients[name] = torch.zeros_like(tensor, device="cpu")
        self.has_run_backward = True

    def judge(
        self, part: Subgraph, outputs: list[Tensor], given: Mapping[GraphValue, Tensor] = {}
    ) -> Hearing:
        built = build([part], shares_weights=True, given=given)
        inputs = tuple(tensor.detach() for tensor in built.inputs)
        reference = Call(built.module, inputs, {}, self.seed)
        with torch.no_grad():
            return Hearing(part, reference, outputs, self.precision)

    def _judge_backward(self, part: Subgraph, gradients: dict[str, Tensor]) -> Hearing:
        built = build([part], shares_weights=True)
        module, (member,), seed = built.module, built.members, self.seed

        def backward(*inputs: Tensor) -> dict[str, Tensor]:
            named = Member(list(inputs), member.weights).differentiable
            with torch.enable_grad():
                pairs = _weighted(list(flatten(module(*inputs)).values()), seed)
            wanted = [named[name] for name in gradients]
            if not pairs:
                return {name: torch.zeros_like(named[name]) for name in gradients}
            ends, weights = zip(*pairs, strict=True)
            found = torch.autograd.grad(ends, wanted, weights, materialize_grads=True)
            return dict(zip(gradients, found, strict=True))

        reference = Call(backward, built.inputs, {}, seed)
        return Hearing(part, reference, gradients, self.precision, is_backward=True)


def _weighted(outputs: list[Any], seed: int) -> list[tuple[Tensor, Tensor]]:
    """Each differentiable output, with the random gradient that is sent back into it."""
    pairs = []
    for index, output in enumerate(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            generator = torch.Generator().manual_seed(seed + index)
            drawn = torch.randn(output.shape, generator=generator, dtype=output.dtype, device="cpu")
            pairs.append((output, drawn.to(output.device)))
    return pairs


def _split(parts: list[Subgraph]) -> list[list[Subgraph]]:
    """One op may have spoilt the batch, or the back end may take only graphs with one output."""
    if len(parts) > 1:
        return [parts[: len(parts) // 2], parts[len(parts) // 2 :]]
    (part,) = parts
    if len(part.outputs) == 1:
        return []
    cones = (part.cone(part.by_index[value.writer], len(part) + 1) for value in part.outputs)
    return [[replace(c, only=(value,))] for c, value in zip(cones, part.outputs, strict=True)]
