"""The usual slips in a constant: a count that is off by one, and another epsilon."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...._program.ir import Node
from ...._verdict import Finding
from ..failure import FailedOutput, Hypothesis, Series, kinds_of, place, with_argument

# Libraries' epsilons run from 1e-12 (BERT's layer norm) to 1e-3 (Keras's).
LARGEST_EPSILON = 1e-3
# Under this, a divisor is more often part of a formula than the length of a sum.
_MIN_COUNT = 8


def wrong_counts(failure: FailedOutput) -> Iterator[Series]:
    divisions = [node for node in failure.nodes("div") if _is_count(node.args[1])]
    for nodes in with_one_constant(divisions):
        due = int(nodes[0].args[1])
        for used in (due - 1, due + 1):
            yield [_hypothesis(nodes, "scale", "wrong_count", due, used)]


def wrong_epsilons(failure: FailedOutput) -> Iterator[Series]:
    additions = [node for node in failure.nodes("add") if _is_epsilon(node.args[1])]
    for nodes in with_one_constant(additions):
        due = nodes[0].args[1]
        power = round(math.log10(due))
        larger = [10.0**each for each in range(power + 1, round(math.log10(LARGEST_EPSILON)) + 1)]
        for values in ([10.0 ** (power - 1), 0.0], larger):
            yield [_hypothesis(nodes, "offset", "wrong_epsilon", due, used) for used in values]


def _is_count(item: Any) -> bool:
    return isinstance(item, int | float) and item >= _MIN_COUNT and item % 1 == 0


def _is_epsilon(item: Any) -> bool:
    return isinstance(item, float) and 0 < item <= LARGEST_EPSILON


def with_one_constant(nodes: list[Node]) -> Iterator[list[Node]]:
    for constant in dict.fromkeys(node.args[1] for node in nodes):
        yield from kinds_of([node for node in nodes if node.args[1] == constant])


def _hypothesis(
    nodes: list[Node], cause: str, message_id: str, due: float, used: float
) -> Hypothesis:
    finding = Finding("bug", cause, message_id, {"due": due, "used": used}, where=place(nodes))
    return Hypothesis(finding, dict.fromkeys(nodes, partial(with_argument, 1, used)))
