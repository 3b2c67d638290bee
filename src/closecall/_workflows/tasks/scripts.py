"""A Python file whose sizes are numbers in its text, run with others in their place."""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")


class Size(NamedTuple):
    name: str  # a global's, such as "dim" or "shape[1]"; or where the number stands
    value: int


class Script:
    def __init__(self, text: str, file: str, module: str) -> None:
        self._text, self._file, self._module = text, file, module
        # Triton reads a kernel's source back, and so does a traceback.
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file

    @classmethod
    def read(cls, path: Path, module: str) -> "Script":
        sys.path.append(str(path.resolve().parent))  # for its neighbours, which shadow nothing
        return cls(decode_source(path.read_bytes()), str(path.resolve()), module)

    @property
    def sizes(self) -> dict[Size, int]:
        return {size: size.value for size, _ in _numbers(ast.parse(self._text, self._file))}

    def run(
        self, sizes: Mapping[Size, int] = {}, context: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        """Its globals, which start as `context`. Those computed from a size follow it."""
        tree = ast.parse(self._text, self._file)
        swaps = {node: sizes[size] for size, node in _numbers(tree) if size in sizes}
        code = compile(ast.fix_missing_locations(_Swap(swaps).visit(tree)), self._file, "exec")
        module = sys.modules[self._module] = ModuleType(self._module)
        shared = {name: value for name, value in context.items() if not name.startswith("__")}
        vars(module).update(shared, __file__=self._file)
        exec(code, vars(module))
        return vars(module)


class _Swap(ast.NodeTransformer):
    def __init__(self, values: Mapping[ast.expr, int]) -> None:
        self._values = values

    def visit(self, node: Any) -> Any:
        if node in self._values:
            return ast.copy_location(ast.Constant(self._values[node]), node)
        return self.generic_visit(node)


def _numbers(tree: ast.Module) -> Iterator[tuple[Size, ast.expr]]:
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef) and statement.name in _INPUT_FUNCTIONS:
            for inner in statement.body:
                yield from _assigned(inner) or _within(inner, f"a size in {statement.name}")
        else:
            yield from _assigned(statement)


def _assigned(statement: ast.stmt) -> list[tuple[Size, ast.expr]]:
    if isinstance(statement, ast.Assign):
        names = " and ".join(map(ast.unparse, statement.targets))
        return list(_named(statement.targets[0], statement.value, names))
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return list(_named(statement.target, statement.value, ast.unparse(statement.target)))
    return []


def _named(target: ast.expr | None, value: ast.expr, name: str) -> Iterator[tuple[Size, ast.expr]]:
    if (number := _integer(value)) is not None:
        yield Size(name, number), value
    elif isinstance(value, ast.Tuple | ast.List):
        parts = target.elts if isinstance(target, ast.Tuple) else []
        for index, item in enumerate(value.elts):
            if len(parts) == len(value.elts):
                yield from _named(parts[index], item, ast.unparse(parts[index]))
            else:
                yield from _named(None, item, f"{name}[{index}]")


def _within(node: ast.AST, name: str) -> Iterator[tuple[Size, ast.expr]]:
    if isinstance(node, ast.expr) and (number := _integer(node)) is not None:
        yield Size(name, number), node
    elif not isinstance(node, ast.BinOp):  # in `x * 100` it is a factor
        for child in ast.iter_child_nodes(node):
            yield from _within(child, name)


def _integer(node: ast.expr) -> int | None:
    """The value of a number such as 4096 or 2048 * 2."""
    if all(isinstance(each, ast.Constant | ast.BinOp | ast.operator) for each in ast.walk(node)):
        with suppress(ArithmeticError, TypeError, ValueError):
            if type(value := eval(ast.unparse(node), {})) is int:
                return value
    return None
