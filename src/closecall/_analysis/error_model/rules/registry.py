"""What a rule is, and the table of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ...._core.formats import FORMATS, Format, coarsest
from ...._precision import Precision
from ...._program.ir import Node, Program, argument
from ...._program.tensors import is_float


@dataclass(frozen=True)
class OpContext:
    """One op in the exact replay."""

    node: Node
    program: Program
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    result: Tensor
    contract: Precision
    arithmetic: Format  # of the registers
    inside: Format  # in which the op's own steps may be stored
    operands: Format  # in which its inputs may reach a matrix unit
    thorough: bool  # whether to look for the errors that only structured data has

    def get(self, name: str) -> Any:
        return argument(self.node.op, self.args, self.kwargs, name)

    @property
    def float_inputs(self) -> dict[int, Tensor]:
        return {index: x for index, x in enumerate(self.inputs) if is_float(x)}

    @property
    def accumulator(self) -> Format:
        return coarsest(self.arithmetic, FORMATS.get(self.contract.accumulator or ""))


@dataclass
class RoundingError:
    """RMS errors of one result, beyond the rounding of its store."""

    independent: Tensor | None = None  # with a sign of its own in each element
    common_mode: Tensor | None = None  # with one sign for the whole tensor
    random_walk: tuple[Tensor, int] | None = None  # steps that add up along a dimension
    inputs: dict[int, Tensor] = field(default_factory=dict)  # as if these inputs were off
    relative: float = 0.0  # independent, as a share of each element
    relative_bias: float = 0.0  # a share of each element, with one sign for the whole program

    def add_independent(self, sigma: Tensor | None) -> None:
        if sigma is not None:
            self.independent = sigma if self.independent is None else self.independent.hypot(sigma)


Model = Callable[[OpContext], RoundingError]


@dataclass(frozen=True)
class RoundingRule:
    model: Model | None = None
    is_exact: bool = False  # it moves or picks values, and rounds nothing
    discontinuous: bool = False  # a small change in its input can make a large one in its result
    saturating: bool = False  # on one side of a kink, an input's noise does not reach the result
    # When any of several equal values may be picked: only if rounding made them equal, or always.
    ties: Literal["rounded", "always"] | None = None
    is_fallback: bool = False


RULES: dict[str, RoundingRule] = {}


def add_rule(rule: RoundingRule, names: str) -> None:
    RULES.update(dict.fromkeys(names.split(), rule))


def error_model(names: str, discontinuous: bool = False) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        add_rule(RoundingRule(model, discontinuous=discontinuous), names)
        return model

    return register
