"""Subgraphs as torch.fx Modules, in which a compiler sees each call as the user wrote it."""

import copy
import dis
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, GetSetDescriptorType
from typing import Any, NamedTuple, cast

from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from ...._program import compat
from ...._program.capture.isolation import Copier
from .subgraph import GraphNode, GraphValue, Subgraph

# A function mode is shown `x + y` as x.add(y), where Dynamo and torch.fx see operator.add.
_SYMBOLS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor"},
}
# Python 3.10 has an opcode for each, where later ones have BINARY_OP.
_OPCODES = {
    f"{kind}_{name}": symbol
    for kind in ("BINARY", "INPLACE")
    for name, symbol in {
        **{"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//"},
        **{"MODULO": "%", "POWER": "**", "MATRIX_MULTIPLY": "@", "AND": "&", "OR": "|", "XOR": "^"},
    }.items()
}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_REFLECTED = {f"__r{name}__" for name in (*_SYMBOLS.values(), "div")}
_DISPATCHERS = (*compat.FUNCTION_MODE_FILES, str(Path(__file__).parent))


class FxCall(NamedTuple):
    kind: str
    target: Any
    args: tuple[Any, ...]


def as_fx_call(function: Any, args: tuple[Any, ...]) -> FxCall:
    """Call it from `__torch_function__`."""
    name = getattr(function, "__name__", "")
    if isinstance(getattr(function, "__self__", None), GetSetDescriptorType) and name == "__get__":
        return FxCall("call_function", getattr, (*args, function.__self__.__name__))
    owner = getattr(function, "__qualname__", "").partition(".")[0]
    if owner not in ("Tensor", "TensorBase") and getattr(Tensor, name, None) is not function:
        return FxCall("call_function", function, args)
    if name in ("__getitem__", "__setitem__"):
        return FxCall("call_function", getattr(operator, name), args)
    return _as_operator(name, args) or FxCall("call_method", name, args)


def caller() -> FrameType:
    """The frame that made the call which a function mode is handling."""
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith(_DISPATCHERS):
        frame = frame.f_back
    return cast(FrameType, frame)


def _as_operator(name: str, args: tuple[Any, ...]) -> FxCall | None:
    frame = caller()
    at = _instructions(frame.f_code).get(frame.f_lasti)
    if at is not None and at.opname == "UNARY_NEGATIVE":
        return FxCall("call_function", operator.neg, args)
    if at is None or len(args) != 2:
        return None
    if at.opname == "COMPARE_OP" and _COMPARISONS.get(at.argval) == name.strip("_"):
        return FxCall("call_function", getattr(operator, name.strip("_")), args)
    symbol = at.argrepr if at.opname == "BINARY_OP" else _OPCODES.get(at.opname, "")
    if (meant := _SYMBOLS.get(symbol.removesuffix("="))) is None:
        return None
    commutes = name in ("add", "mul")
    if name in _REFLECTED or (commutes and _starts_with(at, args[1], frame.f_code)):
        args = args[::-1]
    elif name.endswith("_") and (not name.startswith("__") or name.startswith("__i")):
        meant = f"i{meant}"
    return FxCall("call_function", getattr(operator, f"__{meant}__"), args)


def _starts_with(at: dis.Instruction, operand: Any, code: CodeType) -> bool:
    """Whether this literal stands on the left, as in `0.5 * x`. Python 3.10 does not say."""

    def start(each: dis.Instruction) -> Any:
        place = getattr(each, "positions", None)
        return (place.lineno, place.col_offset) if place else each.offset

    return any(
        each.opname == "LOAD_CONST" and each.argval is operand and start(each) == start(at)
        for each in _instructions(code).values()
    )


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}


@dataclass
class SubgraphVariables:
    """What one subgraph has in the Module."""

    inputs: list[Tensor] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # those that require grad

    @property
    def differentiable(self) -> dict[str, Tensor]:
        named = {f"input_{index}": each for index, each in enumerate(self.inputs)}
        return {name: each for name, each in named.items() if each.requires_grad} | self.weights


@dataclass
class BatchedModule:
    module: fx.GraphModule
    members: list[SubgraphVariables]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(tensor for member in self.members for tensor in member.inputs)


def build(
    subgraphs: Sequence[Subgraph],
    *,
    shares_weights: bool = False,
    given: Mapping[GraphValue, Tensor] = {},
) -> BatchedModule:
    """Subgraphs share no tensor, or a compiler would merge their equal ops and fuse them otherwise.

    `given` holds values to use in place of the recorded ones.
    """
    builder = _Builder(shares_weights, given)
    members = [builder.add(subgraph) for subgraph in subgraphs]
    outputs = builder.outputs
    builder.graph.output(outputs[0] if len(outputs) == 1 else tuple(outputs))
    module = fx.GraphModule(builder.attributes, builder.graph)
    layers = {id(each) for each in builder.attributes.values()}
    for each in module.modules():
        each.training &= id(each) in layers
    return BatchedModule(module, members)


class _Builder:
    def __init__(self, shares_weights: bool, given: Mapping[GraphValue, Tensor]) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.outputs: list[fx.Node] = []
        self._shares_weights, self._given = shares_weights, given
        self._placeholders: list[fx.Node] = []

    def add(self, subgraph: Subgraph) -> SubgraphVariables:
        member, fx_nodes, kept = SubgraphVariables(), {}, {}
        layers: dict[int, str] = {}
        for value in subgraph.given:
            fx_nodes[value] = self._source(value, member)
            if any(value.memory in node.writes for node in subgraph.nodes):
                fx_nodes[value] = self.graph.call_method("clone", (fx_nodes[value],))
        wanted = set(subgraph.outputs)
        last_writes = {memory: node.index for node in subgraph.nodes for memory in node.writes}
        for node in subgraph.nodes:
            target = node.target
            if node.kind == "call_module":
                if id(target) not in layers:
                    layers[id(target)] = self._layer(node, member)
                target = layers[id(target)]
            self._call(node, target, fx_nodes)
            for value in wanted.intersection(node.results):
                is_overwritten = last_writes.get(value.memory, -1) > node.index
                fx_node = fx_nodes[value]
                kept[value] = (
                    self.graph.call_method("clone", (fx_node,)) if is_overwritten else fx_node
                )
        self.outputs += [kept[value] for value in subgraph.outputs]
        return member

    def _source(self, value: GraphValue, member: SubgraphVariables) -> fx.Node:
        data = self._given.get(value, value.data)
        assert data is not None
        is_shared = value.is_weight and self._shares_weights
        tensor = (data.detach() if is_shared else Copier().copy(data.detach())).detach()
        if not value.is_weight:
            member.inputs.append(tensor.requires_grad_(data.requires_grad))
            last = self._placeholders[-1] if self._placeholders else None
            with self.graph.inserting_after(last) if last else self.graph.inserting_before():
                self._placeholders.append(self.graph.placeholder(f"x{len(self._placeholders)}"))
            return self._placeholders[-1]
        if isinstance(data, nn.Parameter) or data.requires_grad:
            tensor = nn.Parameter(tensor, data.requires_grad)
        name = value.name or f"constant_{sum(map(bool, member.weights))}"
        if tensor.requires_grad:
            member.weights[name] = tensor
        return self.graph.get_attr(self._hold(name, tensor))

    def _layer(self, node: GraphNode, member: SubgraphVariables) -> str:
        shared = {id(each): each for each in node.target.parameters() if self._shares_weights}
        layer = copy.deepcopy(node.target, shared)
        for name, weight in layer.named_parameters(node.name):
            if weight.requires_grad:
                member.weights[name] = weight
        return self._hold(node.name, layer)

    def _hold(self, name: str, item: Any) -> str:
        """Under its name in the model, which an exporter passes on, if that is free."""
        is_taken = hasattr(fx.GraphModule, name.partition(".")[0]) or any(
            f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.")
            for other in ("meta", *self.attributes)
        )
        name = f"copy{len(self.attributes)}.{name}" if is_taken else name
        self.attributes[name] = item
        return name

    def _call(self, node: GraphNode, target: Any, fx_nodes: dict[GraphValue, fx.Node]) -> None:
        args, kwargs = map_aggregate(
            (node.args, node.kwargs),
            lambda item: fx_nodes[item] if isinstance(item, GraphValue) else item,
        )
        if node.autocast:
            entered = self.graph.call_function(compat.enter_autocast, node.autocast)
        result = self.graph.create_node(node.kind, target, args, kwargs)
        if node.autocast:
            self.graph.call_function(compat.exit_autocast, (entered,))
        for path, value in node.outputs:
            fx_nodes[value] = args[0] if path is None else result
            for key in path or ():
                fx_nodes[value] = self.graph.call_function(operator.getitem, (fx_nodes[value], key))
