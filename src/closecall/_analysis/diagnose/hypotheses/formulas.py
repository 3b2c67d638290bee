"""Another formula in place of the reference's: a near twin, or one that cancels."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.finding import Finding
from ...._program import ops
from ...._program.decompositions.elementwise import GELU_CUBIC
from ...._program.ir import Node, argument
from ...._program.tensors import torch_dtype
from ...error_model.rules.sums import as_rows
from ..failure import FailedOutput, Hypothesis, kinds_of, place, sites

# Cited: GELU's tanh form (Hendrycks and Gimpel, arXiv 1606.08415).
_TANH_SCALE: float = (2 / torch.pi) ** 0.5
# Cited: its sigmoid form, in the same paper, is x * sigmoid(1.702 x).
_SIGMOID_SCALE = 1.702


def _tanh_gate(x: Tensor) -> Tensor:
    return torch.tanh(_TANH_SCALE * (x + GELU_CUBIC * x**3))


def _gelu_input(inner: Tensor) -> Tensor:
    """Undo the cubic inside the tanh form, by the hyperbolic solution of a depressed cubic."""
    radius: float = (3 * GELU_CUBIC) ** -0.5
    return 2 * radius * (1.5 * inner / (_TANH_SCALE * radius)).asinh().div(3).sinh()


# The step of GELU that differs between its forms: what the kernel uses, and what it gives.
_GELU_TWINS: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
    "erf": {
        "tanh": lambda scaled: _tanh_gate(scaled * math.sqrt(2)),
        "sigmoid": lambda scaled: 2 * torch.sigmoid(scaled * math.sqrt(2) * _SIGMOID_SCALE) - 1,
    },
    "tanh": {"erf": lambda inner: torch.erf(_gelu_input(inner) / math.sqrt(2))},
}

ONE_PASS = "sum(a^2) - 2 sum(ab) + sum(b^2), as in E[x^2] - E[x]^2"
# Textbook forms that cancel, run in the program's own arithmetic.
_CANCELLING: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "expm1": ("exp(x) - 1", lambda x: x.exp() - 1),
    "log1p": ("log(1 + x)", lambda x: (1 + x).log()),
    "erfc": ("1 - erf(x)", lambda x: 1 - x.erf()),
    "tanh": ("1 - 2 / (exp(2x) + 1)", lambda x: 1 - 2 / ((2 * x).exp() + 1)),
    "sinh": ("(exp(x) - exp(-x)) / 2", lambda x: (x.exp() - (-x).exp()) / 2),
    "asinh": ("log(x + sqrt(x^2 + 1))", lambda x: (x + (x * x + 1).sqrt()).log()),
    "atanh": ("log((1 + x) / (1 - x)) / 2", lambda x: ((1 + x) / (1 - x)).log() / 2),
}


def other_gelus(failure: FailedOutput) -> Iterator[Hypothesis]:
    for due, twins in _GELU_TWINS.items():
        gates = [node for node in failure.nodes(due) if due == "erf" or node.source.op in ops.GELUS]
        for used, function in twins.items():
            for nodes in sites(gates):
                facts = {"used": used, "due": due}
                finding = Finding("bug", "formula", "other_gelu", facts, where=place(nodes))
                yield Hypothesis(
                    finding, dict.fromkeys(nodes, partial(_apply, function, torch.float64))
                )


def misplaced_epsilons(failure: FailedOutput) -> Iterator[Hypothesis]:
    """sqrt(v) + eps for sqrt(v + eps), as in a norm; or the reverse, as in Adam."""
    roots = [node for node in failure.nodes(*ops.ROOTS) if _epsilon(node.inputs[0].node)]
    sums = [n for n in failure.nodes("add") if _epsilon(n) and _is_root(n.inputs[0].node)]
    for found, change, used, due in (
        (roots, _epsilon_outside, "outside", "under"),
        (sums, _epsilon_inside, "under", "outside"),
    ):
        for nodes in kinds_of(found):
            facts = {"used": used, "due": due}
            finding = Finding("bug", "formula", "misplaced_epsilon", facts, where=place(nodes))
            yield Hypothesis(finding, dict.fromkeys(nodes, change))


def _epsilon(node: Node | None) -> float:
    """The positive constant that it adds, or else 0."""
    added = node.args[1] if node and node.name == "add" else None
    return max(added, 0.0) if isinstance(added, float) else 0.0


def _is_root(node: Node | None) -> bool:
    return node is not None and node.name == "sqrt"


def _epsilon_outside(node: Node, args: Any, kwargs: Any) -> Tensor:
    epsilon = _epsilon(node.inputs[0].node)
    root: Tensor = (args[0] - epsilon).sqrt() + epsilon
    return root if node.name == "sqrt" else 1 / root


def _epsilon_inside(node: Node, args: Any, kwargs: Any) -> Tensor:
    root: Tensor = (args[0] ** 2 + args[1]).sqrt()
    return root


def cancelling_formulas(failure: FailedOutput) -> Iterator[Hypothesis]:
    dtype = torch_dtype(failure.arithmetic)
    for name, (formula, function) in _CANCELLING.items():
        if nodes := [node for node in failure.nodes(name) if not node.results[0].dtype.is_complex]:
            changes = dict.fromkeys(nodes, partial(_apply, function, dtype))
            yield Hypothesis(unstable_finding(nodes, formula), changes, is_chaotic=True)
    differences = {node: squared_difference(node) for node in failure.nodes("sum")}
    sums = [node for node, difference in differences.items() if difference]
    if sums and (values := failure.exact_values) is not None:
        stored = failure.assignment.inside(sums[0].results[0])
        ways = [(dtype, False), (dtype, True), *[(torch_dtype(stored), False)] * stored.is_half]
        for dtype, serial in ways:
            yield Hypothesis(
                unstable_finding(sums, ONE_PASS),
                {
                    node: partial(_expanded, [values[v] for v in found.inputs], dtype, serial)
                    for node, found in differences.items()
                    if found
                },
                is_chaotic=True,
            )


def unstable_finding(nodes: list[Node], formula: str) -> Finding:
    cause, facts = "unstable-algorithm", {"formula": formula}
    return Finding("precision-loss", cause, "cancelling_formula", facts, where=place(nodes))


def _apply(function: Any, dtype: torch.dtype, node: Node, args: Any, kwargs: Any) -> Tensor:
    result: Tensor = function(args[0].to(dtype))
    return result.double()


def squared_difference(total: Node) -> Node | None:
    """The `a - b` of `sum((a - b) ** 2)`."""
    square = total.inputs[0].node
    if square is None or total.results[0].dtype.is_complex:
        return None
    is_power = square.name == "pow" and square.get("exponent") == 2
    if not (is_power or (square.name == "mul" and square.args[0] is square.args[1])):
        return None
    inner = square.inputs[0].node
    is_difference = inner is not None and inner.name == "sub" and len(inner.inputs) == 2
    return inner if is_difference and not square.inputs[0].dtype.is_complex else None


def _expanded(
    pair: list[Tensor], dtype: torch.dtype, serial: bool, node: Node, args: Any, kwargs: Any
) -> Tensor:
    dims = argument(node.op, args, kwargs, "dim")
    a, b = (as_rows(x, dims) for x in torch.broadcast_tensors(*pair))
    is_centred = torch.allclose(b[:, 0], a.mean(-1))
    a, b = a.to(dtype), b.to(dtype)

    def total(terms: Tensor) -> Tensor:
        if not serial or terms.equal(terms[:, :1].expand_as(terms)):
            return terms.sum(-1)
        return torch.from_numpy(np.add.accumulate(terms.numpy(), -1))[:, -1]

    count = a.shape[-1]
    if b.equal(b[:, :1].expand_as(b)) and is_centred:
        squares = (total(a * a) / count - (total(a) / count) ** 2) * count
    else:
        squares = total(a * a) - 2 * total(a * b) + total(b * b)
    return squares.clamp_min(0).double().reshape(node.results[0].shape)
