"""The thorough replay, with all the samples of a small value in one tensor.

A call into PyTorch costs as much as the arithmetic on some thousands of elements. So below that
size the samples lie along a first dimension, and one call serves them all. The noise is the same.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._program import ops
from ..._program.execute import Results, arguments, run
from ..._program.ir import Node, Value
from ..._program.numpy_kernels import independent_kernel
from ..._program.schemas import is_pointwise
from .noise import Sample, scatter
from .replay import Replay, Samples, ShadowValue
from .rules import RoundingError, RoundingRule

aten = torch.ops.aten

# Budget: all the samples of one value then take 1 MB, and stay in the processor's cache.
_MAX_STACKED = 2**17
# Where these take a Python number, they take a tensor too.
_ARITHMETIC = {getattr(aten, name).Tensor for name in (ops.ADDITIONS | ops.SCALINGS) - {"rsub"}}


class StackedReplay(Replay):
    def _is_small(self, count: int) -> bool:
        return count * len(self.samples) <= _MAX_STACKED

    def _run_samples(
        self,
        node: Node,
        rule: RoundingRule,
        exact: Results,
        perturbed: dict[int, Tensor],
        scalars: dict[int, Any],
        sites: list[int],
    ) -> list[Samples]:
        shadows = [self._live[value] for value in node.inputs]
        if not all(self._is_small(shadow.exact.numel()) for shadow in shadows):
            return super()._run_samples(node, rule, exact, perturbed, scalars, sites)
        inputs = [self._stack(shadow) for shadow in shadows]
        for at, sigma in perturbed.items():
            inputs[at] = self._with_noise(inputs[at], shadows[at].exact, sigma, sites[at])
        is_plain = len(exact) == 1 and not rule.ties and node.name not in ops.EQUALITIES
        if is_plain and node.inputs and self._is_small(node.results[0].size):
            try:
                found = self._run_at_once(node, inputs, scalars, sites[-1])
            except (RuntimeError, IndexError, ValueError):  # in some samples, perhaps
                found = None
            shape, dtype = torch.Size((len(self.samples), *exact[0].shape)), exact[0].dtype
            if found is not None and found.dtype == dtype and found.numel() == shape.numel():
                return [found.reshape(shape)]
        # Copies, since a few ops take their offsets from the start of a storage.
        apart = [
            aten.unbind_copy.int(stack) if at in perturbed or shadow.samples is not None else None
            for at, (shadow, stack) in enumerate(zip(shadows, inputs, strict=True))
        ]
        given = (
            [t.exact if each is None else each[i] for t, each in zip(shadows, apart, strict=True)]
            for i in range(len(self.samples))
        )
        return self._run_each(node, rule, exact, given, scalars, sites[-1])

    def _run_at_once(
        self, node: Node, inputs: list[Tensor], scalars: dict[int, Any], site: int
    ) -> Tensor | None:
        """The elements of the result in every sample. None if the op cannot be given a stack."""
        x, rank = inputs[0], len(node.results[0].shape)
        if node.name in ops.RESHAPES or node.name == ops.INJECT_ERROR:
            return x
        if node.name == "sum" and x.ndim > 1:
            dims = [dim % (x.ndim - 1) + 1 for dim in node.get("dim") or range(x.ndim - 1)]
            return (independent_kernel(node) or torch.sum)(x, dims)
        if not (is_pointwise(node.op) or node.name in ops.ALSO_POINTWISE) or node.mutates:
            return None
        if scalars and (node.op not in _ARITHMETIC or complex in map(type, scalars.values())):
            return None
        remaining = iter(inputs)

        def aligned(value: Value) -> Tensor:
            stack = next(remaining)
            return stack[(slice(None), *[None] * (rank + 1 - stack.ndim))]

        args, kwargs = arguments(node, aligned)
        if scalars:
            factors = self._column(_factors(self.samples, site), rank)
            args = tuple(
                x + factors * scalars[i] if i in scalars else x for i, x in enumerate(args)
            )
        result: Tensor = run(node, args, kwargs)[0]
        return result

    def _add_to_samples(
        self, shadow: ShadowValue, error: RoundingError, sites: list[int]
    ) -> Samples:
        exact = shadow.exact
        if not self._is_small(exact.numel()):
            return super()._add_to_samples(shadow, error, sites)
        values = self._stack(shadow)
        if error.independent is not None:
            values = self._with_noise(values, exact, error.independent, sites[0])
        if error.common_mode is not None:
            values = values + error.common_mode * self._column(
                _factors(self.samples, sites[1]), exact.ndim
            )
        if error.random_walk is not None:
            steps = self._with_noise(values.new_zeros(()), exact, error.random_walk[0], sites[2])
            values = values + steps.cumsum(error.random_walk[1] % exact.ndim + 1)
        if error.relative_bias:
            values = values * (
                1 + error.relative_bias * self._column(_factors(self.samples, -1), exact.ndim)
            )
        return values

    def _with_noise(self, values: Tensor, exact: Tensor, sigma: Tensor, site: int) -> Tensor:
        rank = exact.ndim + exact.is_complex()
        factor, offset = (self._column(_salts(self.samples, each), rank) for each in (site, ~site))
        noise = scatter(sigma, exact, factor, offset)
        if self.samples[-1].gain != 1:
            noise.mul_(self._column(_factors(self.samples, site).abs(), exact.ndim))
        return noise.add_(values)

    def _stack(self, shadow: ShadowValue) -> Tensor:
        if shadow.samples is None:
            return shadow.exact.expand(len(self.samples), *shadow.exact.shape)
        if not isinstance(shadow.samples, Tensor):
            shadow.samples = torch.stack(shadow.samples)
        return shadow.samples

    def _column(self, each_sample: Tensor, rank: int) -> Tensor:
        return each_sample.view(-1, *[1] * rank)


@lru_cache(maxsize=4096)
def _salts(samples: tuple[Sample, ...], site: int) -> Tensor:
    return torch.tensor([sample.salt(site) for sample in samples], dtype=torch.int64, device="cpu")


@lru_cache(maxsize=4096)
def _factors(samples: tuple[Sample, ...], site: int) -> Tensor:
    return torch.tensor(
        [sample.factor(site) for sample in samples], dtype=torch.float64, device="cpu"
    )
