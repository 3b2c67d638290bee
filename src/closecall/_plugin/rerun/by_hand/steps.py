"""Log the statements of a test and of its helpers as they run, each with the values that it read.

A test's metric passes through Python floats, `math`, NumPy and SciPy, where no dispatch mode sees
it. Its statements can be followed whatever the library.
"""

import ast
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

from ..failure import Place, is_library, names_in, statements_around

# Budget: a loop may link each turn's values to the last one's. Past this, the older are let go.
_MAX_KEPT_BYTES = 2**29
# Budget: a helper that runs more statements than this, or lies deeper, is a kernel or a model.
_MAX_HELPER_STEPS, _MAX_HELPER_DEPTH = 1000, 3
_ALSO_ATOMIC = ("scipy", "jax", "builtins", "math", "None")
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Returned:
    """A call that a statement made."""

    code: CodeType
    value: Any
    step: "StatementRun | None"  # the `return`, if the function was followed


@dataclass(eq=False)
class StatementRun:
    """One run of a statement; of a compound one, only its head."""

    statement: ast.stmt
    log: "FrameLog"
    held: dict[str, Any]  # the local variables that it read
    origins: dict[str, "StatementRun"]  # where those were last written
    guard: "StatementRun | None" = None  # the `if` that it is under
    kept_bytes: int = 0
    serial: int = field(default_factory=lambda: next(_serial_numbers))
    calls: list[Returned] = field(default_factory=list)
    is_taken: bool = False  # for an `if`: whether its test was true
    has_raised: bool = False
    is_loss: bool = False  # what it wrote was backpropagated: a model is trained on it

    def name_of(self, value: Any) -> str | None:
        """What the outermost caller calls it: a helper's own names say little."""
        if self.log.caller and (name := self.log.caller.name_of(value)):
            return name
        steps = (self, *self.origins.values())
        return next((n for step in steps for n, each in step.held.items() if each is value), None)

    @property
    def places(self) -> list[Place]:
        return [Place(self.log.code.co_filename, self.statement.lineno), *self.log.callers]


class FrameLog:
    """A frame's trace function. So a traceback leads to the log of each frame in it."""

    def __init__(
        self, tracer: "StepTracer", frame: FrameType, caller: StatementRun | None, depth: int
    ):
        self.code, self.names = frame.f_code, frame.f_globals
        self.callers = caller.places if caller else []
        self.depth = depth  # below the last frame that is there for its assertions
        self.current: StatementRun | None = None
        self.failed: StatementRun | None = None  # the last that raised
        self.branches: dict[ast.stmt, StatementRun] = {}  # the last run of each `if`
        self._tracer, self.caller, self._steps = tracer, caller, 0
        self._writers: dict[str, StatementRun] = {}

    def __call__(self, frame: FrameType, event: str, value: Any) -> "FrameLog":
        if event == "line":
            self._on_line(frame)
        elif event == "exception" and self.current:
            self.current.has_raised, self.failed = True, self.current
        elif event == "return" and not (self.current and self.current.has_raised):
            self._on_return(value)
        return self

    def _on_line(self, frame: FrameType) -> None:
        statement, branch = _statement_at(self.code.co_filename, frame.f_lineno)
        last = self.current
        if statement is None or (last and statement is last.statement):
            return
        if last:
            if isinstance(last.statement, ast.If):
                last.is_taken = statement is last.statement.body[0]
            self._finish(last)
        self._steps += 1
        if self._steps > _MAX_HELPER_STEPS and not self._tracer.is_wanted(self.code):
            frame.f_trace_lines, self.current = False, None
            return
        local, guard = frame.f_locals, self.branches.get(branch)  # type: ignore[arg-type]
        read, written = reads_and_writes(statement)
        held = {name: _snapshot(local[name]) for name in read if name in local}
        # A write under an `if` may be one of many, as in `ok = False`.
        linked = (*read, *written) if guard else read
        origins = {name: self._writers[name] for name in linked if name in self._writers}
        kept = sum(map(_bytes_of, held.values()))
        earlier = max((each.kept_bytes for each in origins.values()), default=0)
        if earlier > _MAX_KEPT_BYTES:
            origins, earlier = {}, 0
        self.current = StatementRun(statement, self, held, origins, guard, kept + earlier)

    def _finish(self, step: StatementRun) -> None:
        match step.statement:
            case ast.If():
                self.branches[step.statement] = step
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "backward"))):
                step.origins.get(name, step).is_loss = True
        self._writers |= dict.fromkeys(reads_and_writes(step.statement)[1], step)
        if not (step.has_raised or self.depth):
            self._tracer.on_passed(step)

    def _on_return(self, value: Any) -> None:
        last = self.current
        if last:
            self._finish(last)
        if self.caller:
            is_return = last is not None and isinstance(last.statement, ast.Return)
            self.caller.calls.append(Returned(self.code, value, last if is_return else None))
        # Steps and their log refer to each other, and must not wait for the cycle collector.
        self.current, self.failed, self.caller = None, None, None
        self._writers, self.branches = {}, {}


class StepTracer:
    def __init__(
        self, is_wanted: Callable[[CodeType], bool], on_passed: Callable[[StatementRun], None]
    ) -> None:
        """`is_wanted` picks the functions to follow. Their helpers are followed too."""
        self.is_wanted, self.on_passed = cache(is_wanted), on_passed

    def tracing(self) -> AbstractContextManager[None]:
        return _traced_by(self._on_call)

    def _on_call(self, frame: FrameType, event: str, value: Any) -> FrameLog | None:
        code, above = frame.f_code, log_of(frame.f_back)
        caller = above.current if above else None
        if above and above.code.co_name == "decorate_context":  # as of `@torch.no_grad()`
            caller, above = above.caller, above.caller.log if above.caller else None
        if code.co_flags & inspect.CO_GENERATOR or code.co_name.startswith("<"):
            return None
        if self.is_wanted(code):
            return FrameLog(self, frame, caller, 0)
        if above is None or caller is None:
            return None
        # A call whose result is dropped is made for its assertions.
        depth = above.depth + (not isinstance(caller.statement, ast.Expr))
        frame.f_trace_lines = depth <= _MAX_HELPER_DEPTH and not is_atomic(
            frame.f_globals.get("__name__")
        )
        return FrameLog(self, frame, caller, depth)


def is_atomic(module: str | None) -> bool:
    """Whether its functions are single operations, whose insides are not followed."""
    return is_library({"__name__": module}) or str(module).partition(".")[0] in _ALSO_ATOMIC


def untraced() -> AbstractContextManager[None]:
    """A subtest is judged while its test is still running."""
    return _traced_by(None)


@contextmanager
def _traced_by(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


def log_of(frame: FrameType | None) -> FrameLog | None:
    log = frame and frame.f_trace
    return log if isinstance(log, FrameLog) else None


@cache
def _statement_at(file: str, line: int) -> tuple[ast.stmt | None, ast.If | None]:
    """And the `if` that it is under. `if bad: raise`, on one line, is its `if`."""
    around = statements_around(file, line)
    if not around:
        return None, None
    is_one_line = len(around) > 1 and around[-2].lineno == around[-1].lineno
    *outer, statement = around[:-1] if is_one_line and isinstance(around[-2], ast.If) else around
    return statement, next((each for each in outer[::-1] if isinstance(each, ast.If)), None)


@cache
def reads_and_writes(statement: ast.stmt) -> tuple[frozenset[str], frozenset[str]]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return frozenset(), frozenset({statement.name})
    nested = (ast.stmt, ast.excepthandler, ast.match_case)
    head = [each for each in ast.iter_child_nodes(statement) if not isinstance(each, nested)]
    read = {name for each in head for name in names_in(each, ast.Load)}
    written = {name for each in head for name in names_in(each, (ast.Store, ast.Del))}
    changed = {name} if (name := changed_in_place(statement)) else set()
    return frozenset(read | changed), frozenset(written | changed)


def changed_in_place(statement: ast.stmt) -> str | None:
    match statement:
        case ast.AugAssign(ast.Name(name) | ast.Subscript(ast.Name(name))):
            return name
        case ast.Assign([ast.Subscript(ast.Name(name))]):
            return name
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method))):
            return name if method in ("append", "extend") or method.endswith("_") else None
    return None


def _snapshot(value: Any) -> Any:
    return copy(value) if type(value) in (list, dict) else value


def _bytes_of(value: Any) -> int:
    """No subclasses: to ask one runs its code, perhaps before it is built."""
    with suppress(RuntimeError):  # a sparse tensor
        return int(value.nbytes) if type(value).__name__ in ("Tensor", "ndarray") else 0
    return 0
