"""Which narrowing casts the test asked for, and which are losses of the code under test."""

from dataclasses import dataclass

import torch

from .._formats import FLOAT64, Format, coarsest, format_of
from .._tape.lower import rewrite
from .._tape.program import Node, Program, Value
from .graph import cast, narrows


@dataclass(frozen=True)
class Casts:
    working: Format  # the coarsest that the inputs, the result and the declared casts have
    declared: list[Node]  # those that go below the inputs
    lossy: list[Node]

    @classmethod
    def of(cls, program: Program) -> "Casts":
        inputs = [leaf for leaf in program.leaves if leaf.role == "input" and leaf.is_float]
        given = coarsest(FLOAT64, *(format_of(leaf.dtype) for leaf in inputs))
        # A cast to 8 bits is part of the mathematics, and a table may have any dtype.
        from_data = set(inputs)
        below = []
        for node in program.nodes:
            if not from_data.isdisjoint(node.inputs):
                from_data.update(node.results)
                if narrows(node) and _target(node).eps > given.eps and not _target(node).is_float8:
                    below.append(node)
        declared = [node for node in below if node.source.is_declared]
        working = coarsest(given, format_of(program.outputs[0].dtype), *map(_target, declared))
        return cls(working, declared, [node for node in below if _target(node).eps > working.eps])


def without_losses(program: Program, casts: Casts) -> Program:
    """The program as it would be if it stayed in its working format."""
    wide: torch.dtype = getattr(torch, casts.working.name)
    lost = {node.results[0].dtype for node in casts.lossy}

    def widen(node: Node) -> None:
        for value in node.results:
            if value.dtype in lost:
                value.dtype = wide.to_complex() if value.dtype.is_complex else wide

    return rewrite(program, widen)


def with_inputs_cast(program: Program, format: Format) -> Program:
    """The program for a kernel that was given the same inputs in a narrower dtype."""
    narrow: torch.dtype = getattr(torch, format.name)
    moved: dict[Value, Value] = {
        leaf: cast(cast(leaf, narrow), leaf.dtype)
        for leaf in program.leaves
        if leaf.role == "input"
        and leaf.dtype.is_floating_point
        and leaf.dtype.itemsize > narrow.itemsize
    }
    return rewrite(program, moved=moved)


def _target(node: Node) -> Format:
    return format_of(node.results[0].dtype) or FLOAT64
