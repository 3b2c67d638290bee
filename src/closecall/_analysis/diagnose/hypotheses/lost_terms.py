"""Sums that stop before their last terms."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from ...._program.ir import Node, argument
from ...._verdict import Finding
from ...error_model.rules.sums import as_rows
from ..failure import FailedOutput, Hypothesis, Series, kinds_of, place

# The usual tiles and vector widths; 1 stands for a loop bound that is off by one.
_BLOCKS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


def lost_tails(failure: FailedOutput) -> Iterator[Hypothesis]:
    return chain.from_iterable(lost_tail_series(failure))


def lost_tail_series(failure: FailedOutput) -> Iterator[Series]:
    sums = [node for node in failure.nodes("sum", "mm", "bmm") if sum_length(node) > 1]
    for nodes in filter(None, dict.fromkeys(map(tuple, [sums, *kinds_of(sums)]))):
        losses = {
            tuple(sum_length(node) % block or (block if whole else 1) for node in nodes)
            for block in _BLOCKS
            for whole in (False, True)  # what a block leaves over, or the whole last block
        }
        each = (dict(zip(nodes, lost, strict=True)) for lost in sorted(losses, key=sum))
        yield [
            Hypothesis(
                _tail_finding(lost), {node: partial(_without, k) for node, k in lost.items()}
            )
            for lost in each
            if all(k < sum_length(node) for node, k in lost.items())
        ]


def _tail_finding(lost: dict[Node, int]) -> Finding:
    *_, last = lost
    facts = {"lost": lost[last], "terms": sum_length(last)}
    return Finding("bug", "tail", "lost_terms", facts, where=place(list(lost)))


def sum_length(node: Node) -> int:
    x = node.inputs[0]
    return x.size // node.results[0].size if node.name == "sum" else x.shape[-1]


def _without(lost: int, node: Node, args: Any, kwargs: Any) -> Tensor:
    x: Tensor = args[0]
    if node.name != "sum":
        return x[..., :-lost].matmul(args[1][..., :-lost, :])
    rows = as_rows(x if x.is_complex() else x.double(), argument(node.op, args, kwargs, "dim"))
    return rows[:, :-lost].sum(-1).reshape(node.results[0].shape)
