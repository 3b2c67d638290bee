"""A backward pass that writes where it should not. Its values are judged all the same."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.finding import Finding, worst
from ..._core.tree import instances
from ..._program.backward import autograd_nodes, connected, vjp_or_none
from .invariants import RepeatedRuns

# Each run of the checker has fresh copies and a fresh graph, so these do not disturb it.
SIDE_EFFECTS = ("in-place", "reentrancy")


def unless_meant(side_effect: Finding, repeats: RepeatedRuns) -> Finding:
    """To save memory, fused kernels store a gradient over a tensor that they saved."""
    if side_effect.cause == "reentrancy" and _only_stores_gradients(repeats):
        return Finding("rounding", "reentrancy", "reuses_saved")
    return side_effect


def beside_side_effect(values: Finding, side_effect: Finding) -> Finding:
    """The worse leads, and a note tells of the other. Wrong values come before a side effect."""
    if not values.passes and worst([values, side_effect]) is values:
        return values.with_note("side_effect", effect=side_effect.message_id)
    if side_effect.passes:
        return replace(side_effect, facts=values.facts, resolution=values.resolution)
    return side_effect.with_note("right_values") if values.passes else side_effect


def _only_stores_gradients(repeats: RepeatedRuns) -> bool:
    """Whether each saved tensor that changes ends up as a gradient that its own node returns.

    One that served as scratch space does not, and a weight must outlive the pass.
    """
    order = repeats.order
    inputs, seeds = order.variables(repeats.x), order.seeds.native(repeats.seed)
    pairs = zip(inputs, order.inputs.specs, strict=True)
    weights = [tensor for tensor, spec in pairs if spec.is_parameter]
    changes: list[bool] = []

    def inspect(saved: list[Tensor], before: list[Tensor], gradients: Any, _: Any) -> None:
        for now, old in zip(saved, before, strict=True):
            if not _holds(now, [old]):
                changes.append(
                    _holds(now, instances(gradients, Tensor)) and not _holds(old, weights)
                )

    with torch.enable_grad():
        outputs = order.function(*inputs)
        for node in autograd_nodes(outputs):
            held = getattr(node, "saved_tensors", ()), getattr(node, "__dict__", {})
            if saved := [each for each in instances(held, Tensor) if each.layout == torch.strided]:
                node.register_hook(partial(inspect, saved, [t.detach().clone() for t in saved]))
        vjp_or_none(connected(outputs, dict(enumerate(seeds))), inputs)
    return bool(changes) and all(changes)


def _holds(tensor: Tensor, candidates: list[Tensor]) -> bool:
    """The values of one of these, in any shape."""
    return any(
        (each.numel(), each.dtype, each.device, each.layout)
        == (tensor.numel(), tensor.dtype, tensor.device, tensor.layout)
        and each.flatten().nan_to_num().equal(tensor.flatten().nan_to_num())
        for each in candidates
    )
