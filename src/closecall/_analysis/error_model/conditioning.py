"""What the rounding of a program's inputs must cost, whatever the algorithm."""

import itertools
from typing import Any

from torch import Tensor

from ..._core.formats import FLOAT64, Format, format_of
from ..._program import primitives
from ..._program.execute import Results, evaluate, run_exact
from ..._program.ir import Node, Program, Source, Value, call
from ..._program.lower import rewrite
from ..._program.tensors import widen
from .noise import Sample, rounding
from .rules import rule_for

# Calibrated: a stable program rounds at some tens of steps where its inputs round once, which makes
# its error several times their effect. This is about 250 steps.
BEYOND_CONDITIONING = 16.0
# Derived: an input that is shifted and scaled before use takes two roundings of 0.45u, each at up
# to twice its size.
_STORES = 1.3


def _inputs(program: Program) -> dict[Value, Tensor]:
    floats = (leaf for leaf in program.leaves if leaf.role == "input" and leaf.is_float)
    return {leaf: widen(leaf.data) for leaf in floats if leaf.data is not None}


def with_rounded_inputs(program: Program, format: Format, steps_too: bool = False) -> list[Tensor]:
    """One draw of the exact outputs. Tables that the program works out count as inputs.

    With `steps_too`, the result of each op is rounded once as well.
    """
    from_data = {leaf for leaf in program.leaves if leaf.role == "input"}
    sites = itertools.count()

    def perturbed(x: Tensor, own: Format) -> Tensor:
        return x + Sample(0).scatter(rounding(x.contiguous(), own), x.contiguous(), next(sites))

    def step(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results | None:
        if is_data := not from_data.isdisjoint(node.inputs):
            from_data.update(node.results)
        is_rounded = not is_data or (steps_too and not rule_for(node).is_exact)
        if is_rounded and len(node.outputs) == 1 and node.results[0].is_float:
            own = format_of(node.results[0].dtype) or FLOAT64
            return [perturbed(run_exact(node, args, kwargs)[0], own)]
        return None

    given = {leaf: perturbed(x, format) for leaf, x in _inputs(program).items()}
    return evaluate(program, step, given)


def with_noisy_inputs(program: Program) -> Program:
    """Its samples round each input anew."""
    source, inputs = Source("input"), _inputs(program)
    moved = {v: call(primitives.inject_error, (v, v, 0.0, _STORES), v, source) for v in inputs}
    return rewrite(program, moved=moved)
