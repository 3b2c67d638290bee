"""Which comparison made a test fail. Others may have been meant to fail, or not have mattered."""

import ast
import linecache
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple, TypeGuard

_LIBRARIES = ("torch", "numpy", "closecall", "unittest", "_pytest", "pluggy", "contextlib")
_COMPARING_MODULES = ("torch.testing._comparison", "torch.autograd.gradcheck", "numpy.testing")
_COMPARING_NAMES = re.compile(r"close|almost|gradcheck|array_equal|\.equal\b|abs\b|\bnorm\(", re.I)
_COMPARING_WORDS = re.compile(r"not close|not equal!|Mismatch|allclose|isclose")
_UPPER_BOUND = re.compile(r"<|assertLess")


class Place(NamedTuple):
    file: str
    line: int

    @property
    def is_in_a_test_file(self) -> bool:
        return "test" in PurePath(self.file).name


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def stack_places(limit: int | None = None) -> list[Place]:
    """The user's frames that are running now, innermost first."""
    places: list[Place] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(places) != limit:
        if not _is_library(frame):
            places.append(Place(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return places


def chain_of(error: BaseException) -> list[BaseException]:
    """The exception, and those that it wraps."""
    chain, pending = [], [error]
    while pending:
        if (each := pending.pop(0)) not in chain:
            chain.append(each)
            pending += filter(None, (each.__cause__ or each.__context__,))
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return chain


def failing_places(error: BaseException) -> list[Place]:
    """The user's innermost frame in each exception of the chain."""
    places = []
    for each in chain_of(error):
        frames = [
            pair for pair in traceback.walk_tb(each.__traceback__) if not _is_library(pair[0])
        ]
        places += [Place(frame.f_code.co_filename, line) for frame, line in frames[-1:]]
    return places


def may_be_numerical(error: BaseException) -> bool:
    """Whether a second run is worth its time and its side effects."""
    for each in chain_of(error):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        names = (str(frame.f_globals.get("__name__")) for frame in frames)
        if any(name.startswith(_COMPARING_MODULES) for name in names):
            return True
        if isinstance(each, AssertionError) and _COMPARING_WORDS.search(str(each)):
            return True
    if not any(
        isinstance(each, AssertionError) or not isinstance(each, Exception)
        for each in chain_of(error)
    ):
        return False
    code = (ast.unparse(each) for place in failing_places(error) for each in _behind(place))
    # A helper such as `assert agrees(a, b)` may compare anything, if it is given arrays.
    return (
        any(map(_COMPARING_NAMES.search, code)) or "tensor(" in str(error) or "array(" in str(error)
    )


def is_behind(check: Sequence[Place], failure: Place, is_guess: bool = False) -> bool:
    """Whether a comparison with this call stack decided the statement that failed."""
    statements = _behind(failure)
    if is_guess:
        is_bound = any(_UPPER_BOUND.search(ast.unparse(each)) for each in statements)
        if not is_bound or check[0].file != failure.file:
            return False
    spans = [range(each.lineno, (each.end_lineno or each.lineno) + 1) for each in statements]
    lines = [place.line for place in check if place.file == failure.file]
    return failure in check or any(line in span for line in lines for span in spans)


def _behind(place: Place) -> list[ast.stmt | ast.expr]:
    """The statement at a place, the conditions around it, and the assignments that those read."""
    around = [each for each in _statements(place.file) if _covers(each, place.line)]
    if not around:
        return []
    found: list[ast.stmt | ast.expr] = [around[-1]]
    found += [each.test for each in around[:-1] if isinstance(each, ast.If)][-1:]
    scope = next(
        (each for each in reversed(around) if isinstance(each, ast.FunctionDef)), around[0]
    )
    found += [each.test for each in ast.walk(scope) if _leaves_before(each, place.line)]
    names = {name for each in found for name in _names(each)}
    earlier = [each for each in ast.walk(scope) if isinstance(each, ast.Assign | ast.AugAssign)]
    for each in sorted(earlier, key=lambda each: -each.lineno):
        written = {
            node.id
            for node in ast.walk(each)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        if each.lineno < place.line and written & names:
            found.append(each)
            names = names - written | set(_names(each.value))
    return found


def _leaves_before(node: ast.AST, line: int) -> TypeGuard[ast.If]:
    """As in `if allclose(a, b): return`."""
    is_earlier = isinstance(node, ast.If) and (node.end_lineno or line) < line
    return is_earlier and isinstance(node.body[-1], ast.Return | ast.Continue)  # type: ignore[attr-defined]


def _covers(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _names(tree: ast.AST) -> Iterator[str]:
    return (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


@lru_cache(maxsize=8)
def _statements(file: str) -> list[ast.stmt]:
    """Outer statements come before those inside them."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it was edited meanwhile
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
