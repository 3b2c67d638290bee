"""Which comparison made a test fail. Others may have been meant to fail, or not have mattered."""

import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from . import statements

_LIBRARIES = ("torch", "numpy", "closecall", "unittest", "_pytest", "pluggy", "contextlib")
_COMPARING_MODULES = ("torch.testing._comparison", "torch.autograd.gradcheck", "numpy.testing")
_COMPARING_CODE = re.compile(
    r"close|almost|approx|gradcheck|array_equal|\.equal\b|abs\b|\bnorm\(|(err|diff|dist)\w*\(", re.I
)
_COMPARING_WORDS = re.compile(r"not close|not equal!|Mismatch|allclose|isclose|tensor\(|array\(")
_UPPER_BOUND = re.compile(r"<|assertLess")


class Place(NamedTuple):
    file: str
    line: int


Stack = list[Place]  # the user's frames, innermost first


def user_frames() -> Iterator[FrameType]:
    """Those that are running now, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _is_library(frame):
            yield frame
        frame = frame.f_back


def stack_places() -> Stack:
    return [Place(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames()]


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The user's frames that it came through, innermost first."""
    return [pair for pair in traceback.walk_tb(error.__traceback__) if not _is_library(pair[0])][
        ::-1
    ]


def _stack_of(error: BaseException) -> Stack:
    return [Place(frame.f_code.co_filename, line) for frame, line in frames_of(error)]


def chain_of(error: BaseException) -> list[BaseException]:
    """The exception, and those that it only passes on."""
    chain, pending = [], [error]
    while pending:
        if (each := pending.pop(0)) in chain:
            continue
        chain.append(each)
        stack = _stack_of(each)
        passes_on = each.__context__ and (not stack or statements.fails_outright(*stack[0]))
        pending += filter(None, [each.__cause__ or (each.__context__ if passes_on else None)])
        pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return chain


def failing_stacks(error: BaseException) -> list[Stack]:
    return [stack for stack in map(_stack_of, chain_of(error)) if stack]


def may_be_numerical(error: BaseException) -> bool:
    """Whether a second run is worth its time and its side effects."""
    chain = chain_of(error)
    frames = (frame for each in chain for frame, _ in traceback.walk_tb(each.__traceback__))
    if any(str(frame.f_globals.get("__name__")).startswith(_COMPARING_MODULES) for frame in frames):
        return True
    # pytest.fail raises no Exception.
    failures = [e for e in chain if isinstance(e, AssertionError) or not isinstance(e, Exception)]
    code = (statements.code_behind(*stack[0]) for stack in map(_stack_of, failures) if stack)
    return any(_COMPARING_WORDS.search(str(each)) for each in failures) or any(
        map(_COMPARING_CODE.search, code)
    )


def line_behind(check: Sequence[Place], failure: Stack) -> Place | None:
    """The line through which a comparison with this call stack fed the statement that failed."""
    (file, line), callers = failure[0], failure[1:]
    lines = statements.lines_behind(file, line) | {line}
    for depth, place in enumerate(check):
        is_same_call = check[depth + 1 :][: len(callers)] == callers
        if place.file == file and place.line in lines and is_same_call:
            return place
    return None


def is_upper_bound(failure: Stack) -> bool:
    """As in `assert error < 1e-3`, and unlike `assert difference > 0.1`."""
    return bool(_UPPER_BOUND.search(statements.code_behind(*failure[0])))
