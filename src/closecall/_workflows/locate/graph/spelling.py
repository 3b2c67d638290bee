"""How a call is written in a graph, so that a compiler's front end sees what the user wrote."""

import dis
import operator
import sys
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, GetSetDescriptorType
from typing import Any, NamedTuple, cast

from torch import Tensor

from ...._program import compat

# A function mode is shown `x + y` as x.add(y), where Dynamo and torch.fx see operator.add.
_SYMBOLS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor"},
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
    if at.opname != "BINARY_OP" or (meant := _SYMBOLS.get(at.argrepr.removesuffix("="))) is None:
        return None
    commutes = name in ("add", "mul")
    if name in _REFLECTED or (commutes and _starts_with(at, args[1], frame.f_code)):
        args = args[::-1]
    elif name.endswith("_") and (not name.startswith("__") or name.startswith("__i")):
        meant = f"i{meant}"
    return FxCall("call_function", getattr(operator, f"__{meant}__"), args)


def _starts_with(at: dis.Instruction, operand: Any, code: CodeType) -> bool:
    """Whether this literal stands on the left, as in `0.5 * x`."""

    def start(each: dis.Instruction) -> Any:
        return each.positions and (each.positions.lineno, each.positions.col_offset)

    return any(
        each.opname == "LOAD_CONST" and each.argval is operand and start(each) == start(at)
        for each in _instructions(code).values()
    )


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}
