"""Comparisons of plain numbers: pytest.approx, assertAlmostEqual and math.isclose."""

import math
import sys
import unittest
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import pytest

from .listener import Listener
from .numpy_checks import as_array
from .patching import Function, patch, rebind

# pytest's documented defaults for approx, and unittest's for assertAlmostEqual.
_REL, _ABS, _PLACES = 1e-6, 1e-12, 7


def install(stack: ExitStack, listener: Listener) -> None:
    base: type = type(pytest.approx(0.0)).__mro__[1]
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        patch(stack, kind, "__eq__", partial(_approx, listener))
    patch(stack, unittest.TestCase, "assertAlmostEqual", partial(_almost_equal, listener))
    rebind(stack, {math.isclose: _isclose(listener, math.isclose)})


def _tell(
    listener: Listener, first: Any, second: Any, passed: bool, rtol: float, atol: float
) -> None:
    with listener.taking_down():
        values = as_array(first), as_array(second)
        if all(each is not None for each in values):
            listener.compared(values, passed, rtol=rtol, atol=atol, equal_nan=False)


def _approx(listener: Listener, equals: Function) -> Function:
    def heard(approx: Any, actual: Any) -> Any:
        # pytest compares each element again to explain a failure.
        if not listener.is_listening or sys._getframe(1).f_globals["__name__"].startswith(
            "_pytest"
        ):
            return equals(approx, actual)
        with listener.paused():
            result = equals(approx, actual)
        rel = approx.rel if approx.rel is not None else _REL if approx.abs is None else 0.0
        atol = _ABS if approx.abs is None else approx.abs
        _tell(listener, actual, approx.expected, bool(result), rel, atol)
        return result

    return heard


def _almost_equal(listener: Listener, check: Function) -> Function:
    def heard(
        case: Any, first: Any, second: Any, places: Any = None, msg: Any = None, delta: Any = None
    ) -> None:
        __tracebackhide__ = True
        passed = False
        try:
            with listener.paused():
                check(case, first, second, places, msg, delta)
            passed = True
        finally:
            if listener.is_listening:
                half_digit = 0.5 * 10.0 ** -(_PLACES if places is None else places)
                _tell(listener, first, second, passed, 0.0, half_digit if delta is None else delta)

    return heard


def _isclose(listener: Listener, isclose: Function) -> Function:
    @wraps(isclose)
    def heard(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
        result = isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol)
        if listener.is_listening:
            _tell(listener, a, b, result, rel_tol, abs_tol)
        return result

    return heard
